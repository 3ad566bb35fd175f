"""Writes an effect's `summary`: one sentence for people. Whatever goes wrong with it, the call goes on without one."""

import logging
import unicodedata
from asyncio import AbstractEventLoop
from collections.abc import Callable, Mapping
from typing import Any

from counterfoil.core import limits
from counterfoil.core.errors import describe
from counterfoil.gate.concurrency import in_thread, outcome_of

log = logging.getLogger("counterfoil")

Writer = Callable[[Mapping[str, Any]], Any]

# Controls, marks that reorder or hide text, and halves of surrogate pairs. A model may have written the arguments.
_UNSHOWN = ("Cc", "Cf", "Cs")
_JOINERS = "\u200c\u200d"  # Persian, Indic scripts and emoji need these two.


def written(write: Writer, arguments: Mapping[str, Any], effect: str, loop: AbstractEventLoop | None) -> str | None:
    """Return the summary as one line of bounded length, or None if it fails or takes too long."""
    seconds = limits.SUMMARY_SECONDS
    try:
        text = in_thread(lambda: outcome_of(write(arguments), loop, seconds)).result(seconds)
        if not isinstance(text, str | None):
            raise TypeError(f"It returned a {type(text).__name__}, not text.")
    except Exception as error:
        log.warning("The `summary` of the effect %r was left out: %s", effect, describe(error))
        return None
    return _one_line(text or "") or None


def _one_line(text: str) -> str:
    line = " ".join(text.split(maxsplit=limits.SUMMARY_LENGTH))
    if len(line) > limits.SUMMARY_LENGTH:
        line = f"{line[: limits.SUMMARY_LENGTH - 1]}…"
    return "".join("\ufffd" if unicodedata.category(it) in _UNSHOWN and it not in _JOINERS else it for it in line)
