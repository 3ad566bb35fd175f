"""The differences between two policies, by key path."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import Any, Literal

from counterfoil.cli.commands.policy.outline import below
from counterfoil.cli.commands.policy.sources import Found
from counterfoil.cli.output.terminal import exact, line
from counterfoil.cli.output.wording import counted


@dataclass(frozen=True)
class Change:
    path: str
    change: Literal["added", "removed", "changed"]
    old: Any = None
    new: Any = None


def between(old: Any, new: Any, path: str = "") -> Iterator[Change]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in sorted(old.keys() | new.keys()):
            if name not in new:
                yield Change(below(path, name), "removed", old=old[name])
            elif name not in old:
                yield Change(below(path, name), "added", new=new[name])
            else:
                yield from between(old[name], new[name], below(path, name))
    elif isinstance(old, list) and isinstance(new, list):
        yield from _between_lists(old, new, path)
    elif exact(old) != exact(new):  # To Python, 1 and true are equal. To the hash they are not.
        yield Change(path, "changed", old, new)


def _between_lists(old: list[Any], new: list[Any], path: str) -> Iterator[Change]:
    """Yield the changes between two lists, aligned first so that an inserted rule does not change all later ones."""
    for _, *span in SequenceMatcher(None, [*map(exact, old)], [*map(exact, new)]).get_opcodes():
        for was, now in zip_longest(range(*span[:2]), range(*span[2:])):
            if now is None:
                yield Change(below(path, was), "removed", old=old[was])
            elif was is None:
                yield Change(below(path, now), "added", new=new[now])
            else:
                yield from between(old[was], new[now], below(path, now))


def draw(old: Found, new: Found, changes: Sequence[Change]) -> None:
    line((f"Old: {old.title()}", "dim"))
    line((f"New: {new.title()}", "dim"))
    for it in changes:
        if it.change == "added":
            line((f"+ {it.path}: {exact(it.new)}", "green"))
        elif it.change == "removed":
            line((f"- {it.path}: {exact(it.old)}", "red"))
        else:
            line((f"~ {it.path}: {exact(it.old)} -> {exact(it.new)}", "yellow"))
    line(f"{counted(len(changes), 'difference')}." if changes else "They are the same.")
