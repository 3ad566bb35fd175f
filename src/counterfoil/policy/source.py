"""Where a process gets the policy for new runs, and the ones that older runs began with."""

import json
import logging
import os
import threading
from functools import lru_cache
from pathlib import Path

from counterfoil.core.errors import InvalidInput
from counterfoil.core.run import Pinned
from counterfoil.policy import files, sections
from counterfoil.policy.document import EMPTY, Policy

log = logging.getLogger("counterfoil")


class PolicyFile:
    """A policy that follows its file. Each use reads the file, which takes microseconds: mtime can miss a change."""

    def __init__(self, path: str | os.PathLike[str], mode: str | None = None) -> None:
        self.path, self._mode = Path(os.path.abspath(path)), mode
        content = files.content(self.path)
        self._good = Policy._parse(self.path, content, mode)
        self._seen: bytes | str = content
        self._lock = threading.Lock()

    def current(self) -> Policy:
        """Return the file's policy, or the last good policy if the file is now broken or gone."""
        if self._look() != self._seen:
            with self._lock:
                if (found := self._look()) != self._seen:
                    self._take(found)
                    self._seen = found
        return self._good

    def _look(self) -> bytes | str:
        """Return the file's content as bytes, or as text the reason why it cannot be read."""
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
        if isinstance(given, Policy):
            sections.require_deciding_roles(given._ours)
        self._given = PolicyFile(given) if isinstance(given, str | os.PathLike) else given

    def current(self) -> Policy | None:
        """Return the policy in force, or None if the process was given none."""
        return self._given.current() if isinstance(self._given, PolicyFile) else self._given

    def for_new_run(self) -> Pinned:
        return (self.current() or EMPTY)._pinned


@lru_cache(maxsize=64)
def restored(pinned: Pinned) -> Policy:
    return Policy(json.loads(pinned.text), pinned.mode)
