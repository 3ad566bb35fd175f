"""Finding the policy that an argument names: one mode of a file, or the text that a run was pinned to."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from counterfoil.cli.backends.base import POLICY, Backend
from counterfoil.cli.options import Scope
from counterfoil.cli.output.wording import short_hash
from counterfoil.core.errors import InvalidInput
from counterfoil.core.run import Pinned

if TYPE_CHECKING:
    from counterfoil.cli.backends.workspace import Workspace


@dataclass(frozen=True)
class Found:
    pinned: Pinned
    file: Path | None
    """None for a policy that was read from the database."""

    @property
    def data(self) -> dict[str, Any]:
        return dict(json.loads(self.pinned.text))

    def title(self, *, whole: bool = False) -> str:
        hash, mode, _ = self.pinned
        origin = "as stored" if self.file is None else f"from {self.file}"
        return f"Policy {hash if whole else short_hash(hash)}, {'' if mode is None else f'mode {mode}, '}{origin}"

    def document(self) -> dict[str, Any]:
        return {"hash": self.pinned.hash, "mode": self.pinned.mode, "file": self.file and str(self.file)}


def is_hash(name: str | None) -> bool:
    return name is not None and re.fullmatch(r"[0-9a-fA-F]{1,64}", name) is not None and not os.path.isfile(name)


def required_path(space: "Workspace", file: str | None) -> Path:
    path = space.policy_path(file)
    if path is None:
        raise InvalidInput(
            f'No policy is in force here. Name a file, or set ${POLICY} or "counterfoil": {{"policy": '
            '"./policy.yaml"} in langgraph.json.',
            code="no_policy",
        )
    return path


def read(names: Sequence[str | None], modes: Sequence[str | None], scope: Scope) -> list[Found]:
    """Return the policy for each file name or hash. A name of None means the file in force."""
    hashes = [name for name in names if name is not None and is_hash(name)]
    if any(name in hashes and mode is not None for name, mode in zip(names, modes, strict=True)):
        raise InvalidInput("--mode chooses within a file. A hash names one mode already.")
    if scope.url is not None and not hashes:
        raise InvalidInput("With --url, give the hash of a policy. `counterfoil runs` lists them.")
    # Before a project's environment is loaded, which must have no say in who is sent the API key.
    backend = scope.backend() if hashes else None
    stored = {name: Found(backend.policy(name), None) for name in hashes} if backend else {}
    if len(hashes) == len(names):
        return [stored[name] for name in hashes]
    space = _workspace(backend, scope.config)

    def from_file(name: str | None, mode: str | None) -> Found:
        file = space.policy_at(required_path(space, name), mode)
        return Found(file.current()._pinned, file.path)

    return [stored.get(name or "") or from_file(name, mode) for name, mode in zip(names, modes, strict=True)]


def _workspace(backend: Backend | None, config: Path | None) -> "Workspace":
    """Return the backend's workspace, if any. A second would take the project's loaded variables for the shell's."""
    from counterfoil.cli.backends.local import Local

    return backend.space if isinstance(backend, Local) else Scope(config=config).workspace()
