"""Finds where in a node's code a call was made, and whether that place is in a loop."""

import ast
import linecache
import threading
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

_parsing = threading.Lock()


class CodeSite(NamedTuple):
    digest: str
    in_loop: bool
    """A call also counts as in a loop if it runs in a thread or an asyncio task of its own, as under `gather`."""


@lru_cache(256)
def loops_in(file: str) -> list[tuple[int, range]] | None:
    """Return the first line of each loop with the lines that it repeats, or None if there is no source to read."""
    try:
        tree = _parsed("".join(linecache.getlines(file)))
    except SyntaxError:  # The file has changed since it was imported.
        return None
    loops = []
    for node in ast.walk(tree):
        match node:
            case ast.For() | ast.AsyncFor():
                first = node.body[0].lineno
            case ast.While() | ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                first = node.lineno
            case ast.Call(func=ast.Name(id="map")):
                first = node.lineno
            case _:
                continue
        loops.append((node.lineno, range(first, (node.end_lineno or first) + 1)))
    return loops if tree.body else None


def _parsed(source: str) -> ast.Module:
    """Parse source in any thread.

    Python 3.11 raises `SystemError` if another parse runs during a garbage collection inside this one. The lock keeps
    our own threads apart, and the second try is for other code that parses.
    """
    with _parsing:
        with suppress(SystemError):
            return ast.parse(source)
        return ast.parse(source)
