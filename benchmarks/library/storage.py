"""The size on disk of one long thread, where each turn is a run of a message and a reply."""

import random
import string
from dataclasses import dataclass
from pathlib import Path

from langchain.agents import create_agent

from benchmarks.library import runners
from counterfoil.testing import ScriptedModel

# Two messages a turn, so 400 turns hold 0.8 MB.
_MESSAGE_BYTES = 1000
# Drawn at random, these carry six bits a byte: no compressor could take off more than a quarter.
_ALPHABET = string.ascii_letters + string.digits + " ."


@dataclass(frozen=True)
class Size:
    turns: int
    text_bytes: int
    disk_bytes: int


async def measure(runner: runners.Runner, folder: Path, stops: list[int]) -> list[Size]:
    """At each stop the database is closed, and every file in the folder counted. The folder must start empty."""
    graph = create_agent(ScriptedModel(script=lambda messages: _text(len(messages))))
    sizes: list[Size] = []
    for start, stop in zip([0, *stops], stops, strict=False):
        async with runner(graph, folder / "thread.db") as say:
            for turn in range(start, stop):
                messages = await say("long", _text(2 * turn))
        # Every turn loads the thread from the database, so a store that saved space by losing text fails here.
        texts = [str(message.text) for message in messages]
        if texts != [_text(position) for position in range(2 * stop)]:
            raise runners.Invalid(f"After {stop} turns the thread does not hold what was said.")
        sizes.append(Size(stop, sum(len(text.encode()) for text in texts), _bytes_in(folder)))
    return sizes


def _bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def _text(position: int) -> str:
    return "".join(random.Random(position).choices(_ALPHABET, k=_MESSAGE_BYTES))
