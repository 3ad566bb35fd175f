"""The seeded plan of kills. It names places in the recordings, so that every runtime gets the same one."""

import itertools
import random
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal, NamedTuple

from conformance.airline.recordings import Conversation

# A few steps of the graph, so that a kill can land anywhere from its cue to the next commit and beyond.
_LONGEST_DELAY = 0.025

Stage = Literal["turn", "step", "approval", "write"]


class Cue(NamedTuple):
    """The worker is about to do this. Should it die first, the next worker comes to the same cue."""

    stage: Stage
    conversation: str
    position: int


class Fate(StrEnum):
    """What becomes of a request whose sender is killed while it waits for the reply."""

    APPLIED = "after the airline applied it"
    LOST = "before: the request was lost"
    SLOW = "before: the request landed ahead of the restart"
    LATE = "before: the request landed after the restart"


@dataclass(frozen=True)
class Kill:
    """Inside a write if it has a fate, and otherwise `delay` seconds after its cue, wherever the worker is by then."""

    cue: Cue
    fate: Fate | None = None
    delay: float = 0.0


def plan(conversations: list[Conversation], count: int, seed: int) -> list[Kill]:
    """Half are inside a write, and half of those come after the airline has applied it.

    No cue is used twice. That also keeps any one step short of the five deaths in a row that fail a run.
    """
    rng = random.Random(seed)
    writes = [(write.conversation, write.position) for c in conversations for write in c.writes]
    cues: dict[Stage, list[tuple[str, int]]] = {
        "turn": [(turn.conversation, turn.position) for c in conversations for turn in c.turns],
        "step": [(c.name, at) for c in conversations for at, m in enumerate(c.messages) if m.role == "assistant"],
        "approval": writes,
    }
    inside = (count + 1) // 2
    if inside > len(writes):
        raise ValueError(f"these conversations have {len(writes)} writes, which allows {2 * len(writes)} kills")
    fates = itertools.cycle([Fate.APPLIED, Fate.LATE, Fate.APPLIED, Fate.LOST, Fate.APPLIED, Fate.SLOW])
    kills = [Kill(Cue("write", *place), next(fates)) for place in rng.sample(writes, inside)]
    # In equal shares: drawn from one pool, hardly any would fall around an approval.
    for index, (stage, places) in enumerate(cues.items()):
        share = len(range(index, count - inside, len(cues)))
        kills += [Kill(Cue(stage, *place), delay=rng.uniform(0, _LONGEST_DELAY)) for place in rng.sample(places, share)]
    return kills
