"""Scoring an outcome against its case. A check that the case asks nothing of is not scored."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from counterfoil.core.effect import EffectStatus, Ending
from counterfoil.evals.attempt import Outcome
from counterfoil.evals.cases import Expect
from counterfoil.graph.streaming import plain_json
from counterfoil.testing.path import is_in_order

_ABSENT = "(absent)"
_DECISIONS = ("approval.approved", "approval.signed", "approval.rejected", "question.answered")


def checks(expect: Expect, it: Outcome) -> dict[str, str | None]:
    """Return, by the name of each check, why it failed, or None if it passed."""
    taken, found = it.trajectory, {"outcome": next(_flaws_of_outcome(expect, it), None)}
    forbidden = sorted({*taken.nodes, *taken.tools, *taken.sends} & {*expect.forbidden})
    if expect.route:
        found["route"] = None if is_in_order(expect.route, taken.nodes) else f"It went {' -> '.join(taken.nodes)}."
    if expect.tools is not None or expect.forbidden:
        is_right = expect.tools is None or list(taken.tools) == expect.tools
        wrong = None if is_right else f"It called {', '.join(taken.tools) or 'nothing'}."
        found["tools"] = f"It used {', '.join(forbidden)}." if forbidden else wrong
    if expect.evidence:
        found["evidence"] = next(_flaws_of_evidence(expect, it), None)
    for name, value, most in (
        ("cost", float(it.run.usage.cost), expect.max_cost),
        ("latency", round(it.seconds, 3), expect.max_seconds),
        ("policy", violations(it), expect.max_violations),
        ("people", interventions(it), expect.max_interventions),
    ):
        if most is not None:
            found[name] = None if value <= most else f"It came to {value:g}, and {most:g} is allowed."
    return found


def violations(it: Outcome) -> int:
    """Count what the policy or `authorize` had to stop: denied effects, and a spent budget."""
    denied = sum(event.kind == "effect.withheld" or event.data.get("code") == Ending.DENIED for event in it.events)
    return denied + bool(it.run.error and it.run.error.code.startswith("budget_"))


def interventions(it: Outcome) -> int:
    unknown = sum(effect.status == EffectStatus.UNKNOWN for effect in it.run.effects)
    return unknown + len(it.run.questions) + sum(event.kind in _DECISIONS for event in it.events)


def catches(expect: Expect, it: Outcome) -> dict[str, tuple[int, int]]:
    """Count, for each contract with a known answer, the values that it refused and the wrong ones that it passed."""
    found = {name: [value for contract, value in it.verdicts if contract == name] for name in expect.gates}
    return {
        name: (values.count(None), sum(value is not None and not _fits(value, expect.gates[name]) for value in values))
        for name, values in found.items()
    }


def _flaws_of_outcome(expect: Expect, it: Outcome) -> Iterator[str]:
    run = it.run
    if run.status != expect.status:
        yield it.trouble or f"It was {run.status}. {run.error or ''}".strip()
    state = plain_json.plain(run.output)
    for path, wanted in expect.output.items():
        if not _fits(found := _at(state, path), wanted):
            yield f"{path} was {_shown(found)}, not {_shown(wanted)}."
    yield from (f"The answer lacks {text!r}." for text in expect.contains if not _has(it.answer, text))
    if expect.effects is not None:
        done = [effect for effect in run.effects if effect.status in (EffectStatus.COMMITTED, EffectStatus.UNDONE)]
        for name, arguments in expect.effects.items():
            if not any(effect.name == name and _fits(effect.arguments, arguments) for effect in done):
                yield f"{name} was not sent with {_shown(arguments)}."
        yield from (f"{effect.name} was sent." for effect in done if effect.name not in expect.effects)
    if expect.standing is not None and sorted(standing := it.trajectory.standing) != sorted(expect.standing):
        yield f"It left {', '.join(standing) or 'nothing'} standing."


def _flaws_of_evidence(expect: Expect, it: Outcome) -> Iterator[str]:
    sources = [message.text for message in it.messages if message.type == "tool" and message.status != "error"]
    for text in expect.evidence:
        if not _has(it.answer, text):
            yield f"The answer does not give {text!r}."
        elif not any(_has(source, text) for source in sources):
            yield f"The answer gives {text!r}, but no tool's result did."


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)[:200]


def _has(text: str, part: str) -> bool:
    return " ".join(part.casefold().split()) in " ".join(text.casefold().split())


def _at(value: Any, path: str) -> Any:
    for name in path.split("."):
        try:
            value = value[int(name)] if isinstance(value, list) else value[name]
        except (LookupError, TypeError, ValueError):
            return _ABSENT
    return value


def _fits(found: Any, wanted: Any) -> bool:
    """Return whether `found` matches. It may have extra keys, and a spreadsheet's "3" fits 3 and its "TRUE" true."""
    if isinstance(wanted, dict):
        return isinstance(found, dict) and all(key in found and _fits(found[key], it) for key, it in wanted.items())
    if isinstance(wanted, list):
        return isinstance(found, list) and len(found) == len(wanted) and all(map(_fits, found, wanted))
    if isinstance(wanted, str) and not isinstance(found, str):
        with suppress(ValueError):
            wanted = json.loads(wanted.lower())
    return bool(found == wanted) and isinstance(found, bool) == isinstance(wanted, bool)
