"""What `policy try` prints. Each effect is written as it is read, and only the counts are kept."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from counterfoil.cli.commands.policy.replay import Case, Change, Decision, Kind
from counterfoil.cli.commands.policy.sources import Found
from counterfoil.cli.output import documents
from counterfoil.cli.output.terminal import exact, line, when
from counterfoil.cli.output.wording import counted, named_roles, short
from counterfoil.core.approval import Deciders
from counterfoil.core.values import moment

_WORDS: dict[Kind, str] = {"free": "sent freely", "approval": "needs approval", "denied": "denied"}
_MARKS: dict[Change | None, tuple[str, str]] = {
    None: ("same", "dim"),
    "stricter": ("STRICTER", "bold yellow"),
    "looser": ("LOOSER", "bold red"),
    "other_approvers": ("OTHER APPROVERS", "bold yellow"),
}


class _Summary:
    def __init__(self) -> None:
        self.would = Counter[Kind](dict.fromkeys(_WORDS, 0))
        self.changes = Counter[tuple[str, Change, Kind, Kind]]()

    def counting(self, cases: Iterable[Case], only_changed: bool) -> Iterator[Case]:
        for case in cases:
            self.would[case.would.kind] += 1
            if change := case.change:
                self.changes[case.effect.name, change, case.was.kind, case.would.kind] += 1
            if change or not only_changed:
                yield case

    def document(self) -> dict[str, Any]:
        fields = "name", "change", "was", "would", "count"
        changes = [dict(zip(fields, (*kind, count), strict=True)) for kind, count in sorted(self.changes.items())]
        return {"effects": self.would.total(), "would": self.would, "changed": self.changes.total(), "changes": changes}


def draw(policy: Found, cases: Iterable[Case], *, only_changed: bool) -> None:
    line((policy.title(), "dim"))
    summary = _Summary()
    for case in summary.counting(cases, only_changed):
        effect = case.effect
        time, call = when(moment(effect.created_at)), f"{effect.name} {exact(effect.arguments)}"
        line(_MARKS[case.change], (f"  {short(effect.id)}  {time}  ", "dim"), call)
        ending = [f"approval {case.approval.status}"] if case.approval else []
        line(f"    was:   {_said(case.was)} ({', '.join([*ending, f'effect {effect.status}'])})")
        line(f"    would: {_said(case.would)}{_because(case.would)}")
    if not summary.would.total():
        line("The ledger has no effects in this tenant.")
        return
    line()
    line((f"Of {counted(summary.would.total(), 'effect')}, {summary.changes.total():,} would change.", "bold"))
    for (name, change, was, would), count in sorted(summary.changes.items()):
        line(f"  {count:,} {name}: {_WORDS[was]} -> {_WORDS[would]}, ", _MARKS[change])
    free, asked, denied = summary.would.values()
    line(f"It would send {free:,} freely, ask about {asked:,} and deny {denied:,}. Budgets are not replayed.")


def _said(decision: Decision) -> str:
    return _WORDS[decision.kind] + (f" from {_who(decision.deciders)}" if decision.deciders else "")


def _who(it: Deciders) -> str:
    number = "someone" if it.approvers == 1 else f"{it.approvers} people"
    if it.roles:
        return f"{number} with {named_roles(it.roles)}{'' if it.self_approval else ', not the requester'}"
    if it.self_approval:
        return f"{'' if it.approvers == 1 else f'{number}, each '}the requester or an operator"
    return f"{number} with the role operator, not the requester"


def _because(decision: Decision) -> str:
    if decision.code_may_ask:
        return ", unless the code asks for approval"
    if decision.by_code:
        return f". The code {'denies it' if decision.kind == 'denied' else 'asks'} under any policy: {decision.why}"
    return f": {decision.why}" if decision.why else ""


def emit(policy: Found, cases: Iterable[Case], *, only_changed: bool) -> None:
    """Print the report as one JSON document, with a line for each effect."""
    print(f'{{"policy": {json.dumps(policy.document())},\n"effects": [', end="")
    summary = _Summary()
    for number, case in enumerate(summary.counting(cases, only_changed)):
        print("," if number else "", json.dumps(_document(case)), sep="\n", end="")
    print(f'\n],\n"summary": {json.dumps(summary.document())}}}')


def _document(case: Case) -> dict[str, Any]:
    effect = case.effect
    fields = "id", "run_id", "name", "arguments", "requester", "status", "policy_hash"
    return {
        **{name: getattr(effect, name) for name in fields},
        "created_at": documents.plain(moment(effect.created_at)),
        "approval_status": case.approval and case.approval.status,
        "was": _decision(case.was),
        "would": {**_decision(case.would), "by_code": case.would.by_code, "code_may_ask": case.would.code_may_ask},
        "change": case.change,
    }


def _decision(it: Decision) -> dict[str, Any]:
    return {"decision": it.kind, "why": it.why, "deciders": it.deciders and asdict(it.deciders)}
