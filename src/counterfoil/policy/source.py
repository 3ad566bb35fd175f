"""Where a process gets the policy for new runs, and the ones that older runs began with."""

import json
import logging
import os
import threading
from functools import lru_cache
from pathlib import Path

from counterfoil.core.errors import InvalidInput
from counterfoil.core.run import Pinned
from counterfoil.policy import files
from counterfoil.policy.document import EMPTY, Policy

log = logging.getLogger("counterfoil")


class PolicyFile:
    """Follows a file. It is read at each use, which costs microseconds, since its time can hide a quick change."""

    def __init__(self, path: str | os.PathLike[str], mode: str | None = None) -> None:
        self.path, self._mode = Path(os.path.abspath(path)), mode
        content = files.content(self.path)
        self._good = Policy._parse(self.path, content, mode)
        self._seen: bytes | str = content
        self._lock = threading.Lock()

    def current(self) -> Policy:
        """The last good one, if the file is now broken or gone."""
        if self._look() != self._seen:
            with self._lock:
                if (found := self._look()) != self._seen:
                    self._take(found)
                    self._seen = found
        return self._good

    def _look(self) -> bytes | str:
        """The content, or why there is none."""
        try:
            return files.content(self.path)
        except InvalidInput as error:
            return error.message

    def _take(self, found: bytes | str) -> None:
        try:
            if isinstance(found, str):
                raise InvalidInput(found)
            self._good = Policy._parse(self.path, found, self._mode)
        except InvalidInput as error:
            log.error("%s The last good policy, %s, stays in force.", error, self._good.hash[:12])
        else:
            log.info("New runs go under the policy %s (%s).", self._good.hash[:12], self._good.mode)


Given = Policy | PolicyFile | str | os.PathLike[str] | None


class Source:
    def __init__(self, given: Given) -> None:
        if not isinstance(given, Policy | PolicyFile | str | os.PathLike | None):
            raise InvalidInput(f"policy must be a path or a Policy, such as Policy({{...}}). Got {given!r:.80}.")
        self._given = PolicyFile(given) if isinstance(given, str | os.PathLike) else given

    def current(self) -> Policy | None:
        """None where the process was given no policy."""
        return self._given.current() if isinstance(self._given, PolicyFile) else self._given

    def for_new_run(self) -> Pinned:
        return (self.current() or EMPTY)._pinned


@lru_cache(maxsize=64)
def restored(pinned: Pinned) -> Policy:
    return Policy(json.loads(pinned.text), pinned.mode)
