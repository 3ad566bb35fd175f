"""`Policy`: one mode of a policy file, resolved, checked and frozen."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from counterfoil.core import limits
from counterfoil.core.errors import InvalidInput
from counterfoil.core.run import Pinned
from counterfoil.core.values import as_json, checked_name
from counterfoil.policy import files, sections
from counterfoil.policy.frozen import Section


class Policy(Section):
    """A read-only dict of sections, which can also be read as attributes: `policy.prompt.min_length`.

    `budget`, `effects`, `approvals`, `undo_on` and `max_retries` are Counterfoil's. The others are yours.
    """

    hash: str
    """The SHA-256 of the mapping as UTF-8 JSON, with sorted keys and no spaces."""
    mode: str | None
    """The mode's name in its file."""
    _ours: sections.Sections
    _pinned: Pinned

    def __init__(self, data: Mapping[str, Any] | None = None, /, mode: str | None = None) -> None:
        if not isinstance(data, Mapping | None):
            raise InvalidInput("Policy() takes a mapping of sections. For a file, use Policy.load.", code="bad_policy")
        _require_plain_keys(data or {}, "", 0)
        plain = as_json(data or {}, "The policy", limits.POLICY_BYTES)
        text = json.dumps(plain, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
        super().__init__(json.loads(text))  # In one order, whether it comes from a file or from the database.
        pinned = Pinned(hashlib.sha256(text.encode()).hexdigest(), mode and checked_name(mode, "A mode"), text)
        vars(self).update(hash=pinned.hash, mode=mode, _ours=sections.checked(self), _pinned=pinned)

    @classmethod
    def load(cls, path: str | os.PathLike[str], mode: str | None = None) -> Self:
        """Read one mode of a YAML file: the one given, or else the one that the file names."""
        return cls._parse(Path(path), files.content(Path(path)), mode)

    @classmethod
    def _parse(cls, path: Path, content: bytes, mode: str | None) -> Self:
        mode, data = files.resolved(path, content, mode)
        try:
            policy = cls(data, mode)
            sections.require_deciding_roles(policy._ours)
        except InvalidInput as error:
            raise files.unusable(path, f"has a problem in the mode {mode!r}. {error}") from None
        return policy

    def __reduce__(self) -> tuple[Any, ...]:
        return Policy, (dict(self), self.mode)


def _require_plain_keys(value: Any, path: str, depth: int) -> None:
    """Refuse a key that YAML read as a boolean or null, such as a bare `no` or `on`, since nobody would find it."""
    if depth > limits.DEPTH or not isinstance(value, Mapping | list):
        return
    for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
        if key is None or isinstance(key, bool):
            where = f"A key in {path[1:]}" if path else "A section's name"
            raise InvalidInput(f"{where} was read as {json.dumps(key)}. Put it in quotes.", code="bad_policy")
        _require_plain_keys(item, f"{path}.{key}", depth + 1)


EMPTY = Policy()
