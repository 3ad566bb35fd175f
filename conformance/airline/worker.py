"""The process that gets killed. Like a queue's consumer, it is handed every turn not yet acknowledged."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from multiprocessing.connection import Connection

from conformance.airline.client import Airline
from conformance.airline.desk import Desk
from conformance.airline.kills import Cue
from conformance.airline.recordings import Conversation
from conformance.airline.replay import Replay


@dataclass(frozen=True)
class Job:
    open_desk: Callable[[Replay], Desk]
    conversations: list[Conversation]
    airline: Airline


def work(job: Job, acknowledged: int, cues: set[Cue], parent: Connection) -> None:
    """Sends the parent each planned cue that it comes to, and the number of turns done after each turn."""

    def reach(cue: Cue) -> None:
        if cue in cues:
            parent.send(cue)
            parent.recv()
            cues.remove(cue)

    turns = [turn for conversation in job.conversations for turn in conversation.turns]
    with closing(job.open_desk(Replay(job.conversations, job.airline, reach))) as desk:
        for done, turn in enumerate(turns[acknowledged:], acknowledged + 1):
            reach(Cue("turn", turn.conversation, turn.position))
            desk.serve(turn)
            parent.send(done)
        parent.recv()  # Stay alive for a kill that was timed from one of the last cues.


def read(job: Job, parent: Connection) -> None:
    """Sends the parent each conversation's record. This process ran none of them, so all come from the database."""
    with closing(job.open_desk(Replay(job.conversations, job.airline, lambda _: None))) as desk:
        parent.send({conversation.name: desk.record(conversation.name) for conversation in job.conversations})
