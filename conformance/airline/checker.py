"""Compares the airline's own log, and the messages left in the database, with the recordings."""

import json
from collections import Counter
from dataclasses import asdict, dataclass
from itertools import zip_longest

from conformance.airline.desk import Record
from conformance.airline.kills import Fate, Kill
from conformance.airline.recordings import Conversation, Write
from conformance.airline.supervisor import Outcome


@dataclass(frozen=True)
class Report:
    figures: dict[str, int | str]
    problems: list[str]


def check(conversations: list[Conversation], plan: list[Kill], outcome: Outcome) -> Report:
    log = [json.loads(line) for line in outcome.log.read_text(encoding="utf-8").splitlines()]
    events, fates = Counter(line["event"] for line in log), Counter(kill.fate for kill in outcome.kills)
    recorded = [write for conversation in conversations for write in conversation.writes]
    received = [Write(**line["write"]) for line in log if line["event"] == "write"]

    writes = {_identity(write): write for write in [*recorded, *received]}
    expected, actual = [_identity(write) for write in recorded], [_identity(write) for write in received]
    wanted, got = Counter(expected), Counter(actual)
    missing = wanted - got
    repeated = Counter({identity: count for identity, count in (got - wanted).items() if identity in wanted})
    foreign = got - wanted - repeated
    declined = {(c.name, at) for c in conversations for at, message in enumerate(c.messages) if message.is_error}
    took_effect = sum(n for i, n in repeated.items() if (writes[i].conversation, writes[i].position) not in declined)
    is_ordered = [i for i in dict.fromkeys(actual) if i in wanted] == [i for i in expected if i in got]

    problems = [f"received {extra + 1} times: {writes[identity]}" for identity, extra in repeated.items()]
    problems += [f"never received: {writes[identity]}" for identity in missing]
    problems += [f"not in the recordings: {writes[identity]}" for identity in foreign]
    if not is_ordered:
        problems.append("the writes arrived in another order than the recorded one")
    for conversation in conversations:
        problems += [
            f"{conversation.name}: {flaw}" for flaw in _flaws(conversation, outcome.records[conversation.name])
        ]
    problems += [f"the kill planned at {kill.cue} never came" for kill in plan if kill not in outcome.kills]

    intact = sum(outcome.records[c.name].messages == c.messages for c in conversations)
    approved = [record.approved for record in outcome.records.values() if record.approved is not None]
    figures: dict[str, int | str] = {
        "SIGKILLs": len(outcome.kills),
        "  at a random delay after a cue": fates[None],
        "  inside a write": len(outcome.kills) - fates[None],
        **{f"    {fate}": fates[fate] for fate in Fate},
        "Writes recorded": len(recorded),
        "Writes received": len(received),
        "  repeats": repeated.total(),
        "    of a write that took effect (not declined)": took_effect,
        "  missing": missing.total(),
        "  not in the recordings": foreign.total(),
        "  in the recorded order": "yes" if is_ordered else "no",
        "Approvals used": sum(map(len, approved)) if approved else "not kept",
        "Lookups that found the write": events["found"],
        "Lookups answered 'never applied'": events["never_applied"],
        "Late requests that this answer fenced off": events["fenced"],
        "Conversations ending as recorded": f"{intact} of {len(conversations)}",
        "Seconds": f"{outcome.seconds:.1f}",
    }
    return Report(figures, problems)


def _identity(write: Write) -> str:
    return json.dumps(asdict(write), sort_keys=True)


def _flaws(conversation: Conversation, record: Record) -> list[str]:
    flaws = list(record.loose_ends)
    for position, (recorded, kept) in enumerate(zip_longest(conversation.messages, record.messages)):
        if recorded != kept:
            flaws.append(f"message {position} is {kept!r:.200}, but was recorded as {recorded!r:.200}")
            break
    if record.approved is not None and record.approved != [(w.tool, w.arguments) for w in conversation.writes]:
        flaws.append("the approvals used are not one for each write, with its arguments")
    return flaws
