"""`policy check`. A problem stops the file from being used. A warning is a rule that may not do what it seems to."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path

from counterfoil.cli.backends.workspace import Workspace
from counterfoil.cli.commands.policy import declared_effects
from counterfoil.cli.commands.policy.outline import below
from counterfoil.cli.output.terminal import line
from counterfoil.cli.output.wording import counted, short_hash
from counterfoil.core.errors import InvalidInput
from counterfoil.core.principal import LOCAL
from counterfoil.gate.declare.definition import Definition
from counterfoil.policy import conditions, files
from counterfoil.policy.document import Policy
from counterfoil.policy.sections import Rule, suggestion
from counterfoil.runtime.declared import Declared

_OURS = conditions.variables({}, LOCAL)
_TEXT = r"""(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')"""
# CEL's own list of an expression's variables has no fields, and counts those that a macro binds. Text is matched
# first in each of these, so that nothing inside it is taken for code.
_FIELD = re.compile(rf"""{_TEXT}|(?<![\w.])(args|principal)\s*(?:\.\s*(\w+)\b(?!\s*\()|\[\s*["'](\w+)["']\s*\])""")
_BOUND = re.compile(rf"{_TEXT}|\.\s*(?:all|exists|exists_one|existsOne|map|filter)\s*\(\s*(\w+)\s*,")
_TESTED_FOR = re.compile(rf"""["'](\w+)["']\s+in\s+args\b|{_TEXT}|\bhas\s*\(\s*args\s*\.\s*(\w+)\s*\)""")
_DENIED = "A call for which it cannot be evaluated is denied."


@dataclass(frozen=True)
class Finding:
    mode: str | None
    """None for a finding about the file as a whole."""
    message: str


@dataclass
class Report:
    file: Path
    mode: str | None = None
    """The mode in force, or the mode that was asked for."""
    hashes: dict[str, str | None] = field(default_factory=dict)
    """The hash of each mode, or None for a mode that has a problem."""
    problems: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)


def check(space: Workspace, path: Path, only: str | None) -> Report:
    report = Report(path)
    try:
        content = files.content(path)
        modes = files.modes(path, content)
    except InvalidInput as error:
        report.problems.append(Finding(None, error.message))
        return report
    usable: dict[str, Policy] = {}
    for mode in (it for it in modes if only in (None, it)):
        try:
            usable[mode] = Policy._parse(path, content, mode)
        except InvalidInput as error:
            report.problems.append(Finding(mode, error.message))
        report.hashes[mode] = usable[mode].hash if mode in usable else None
    try:  # Every mode may be sound, and the name of the one in force misspelt.
        report.mode = space.policy_at(path, only).current().mode
    except InvalidInput as error:
        if all(error.message != it.message for it in report.problems):
            report.problems.append(Finding(None, error.message))
    effects = _effects(space, report) if usable else None
    for mode, policy in usable.items():
        report.warnings += [Finding(mode, message) for message in _warnings(policy, effects)]
    return report


def _effects(space: Workspace, report: Report) -> Declared | None:
    try:
        return None if space.project is None else declared_effects.effects_of(space.project)
    except InvalidInput as error:
        report.warnings.append(Finding(None, f"The rules were not compared with the project's effects. {error}"))
        return None


def _warnings(policy: Policy, known: Declared | None) -> Iterator[str]:
    for pattern, rules in policy._ours.effects.items():
        path = below("effects", pattern)
        matched = known.matched_by(pattern) if known else []
        if known and (why := known.why_idle(pattern)):
            yield f"{path}: {why}"
        for number, rule in enumerate(rules):
            where = below(path, number) if isinstance(policy["effects"][pattern], list) else path
            yield from (f"{where}: {message}" for message in _about_rule(rule))
            if rule.when is not None:
                yield from (f"{where}.when: {message} {_DENIED}" for message in _about_condition(rule.when, matched))
    budget, effects = policy._ours.budget, known.effects if known else {}
    if policy._ours.undo_on and effects and not any(it.undoes for it in effects.values()):
        yield "undo_on: It undoes nothing, since none of the project's effects has `undoes`."
    for name, limit in {"amount": budget.amount, "tenant_per_day.amount": budget.tenant_per_day.amount}.items():
        if limit is not None and effects and not any(it.has_amount for it in effects.values()):
            yield f"budget.{name}: It limits nothing, since none of the project's effects has an `amount`."


def _about_rule(rule: Rule) -> Iterator[str]:
    """Warn of a rule with no effect. Beside a role or a count, `approve: false` defers them until something asks."""
    if rule.deny or rule.asks or rule.role or rule.approvers > 1 or rule.excludes_requester:
        return
    if rule.approve is False:
        yield "`approve: false` takes nothing away. An approval that the code or another rule asks for still stands."
    elif "deny" in rule.model_fields_set:
        yield "`deny: false` takes nothing away. What another rule denies is still denied."


def _about_condition(text: str, matched: list[Definition]) -> Iterator[str]:
    fields = [(owner, dotted or quoted) for owner, dotted, quoted in _FIELD.findall(text) if owner]
    for name in sorted({name for owner, name in fields if owner == "principal"} - _OURS["principal"].keys()):
        yield f"A principal has no {name!r}. {suggestion(name, _OURS['principal'])}"
    names = {name for name in conditions.compiled(text).variables() if not _needs_no_argument(name)}
    names = names.difference(_BOUND.findall(text)).union(name for owner, name in fields if owner == "args")
    for name in sorted(names.difference(*_TESTED_FOR.findall(text))):
        for effect in matched:
            if name not in effect.parameters:
                close = get_close_matches(name, str(effect.parameters).split(", "), n=1)
                hint = f" Did you mean {close[0]!r}?" if close else ""
                yield f"{name!r} is not an argument of the effect {effect.name!r} ({effect.parameters}).{hint}"


def _needs_no_argument(name: str) -> bool:
    """Return whether `name` is defined for every call, by Counterfoil or by CEL (such as `int`)."""
    try:
        return name == "optional" or conditions.holds(f"{name} == {name}", _OURS)
    except ValueError:
        return False


def draw(report: Report) -> None:
    def findings(mode: str | None, indent: str) -> None:
        for label, colour, found in (("Problem", "red", report.problems), ("Warning", "yellow", report.warnings)):
            for it in found:
                if it.mode == mode:
                    line(indent, (f"{label}: ", colour), it.message)

    findings(None, "")
    for mode, hash in report.hashes.items():
        state = ("cannot be used", "red") if hash is None else (short_hash(hash), "green")
        line((f"Mode {mode}: ", "bold"), state, " (in force)" * (mode == report.mode and len(report.hashes) > 1))
        findings(mode, "  ")
    line(
        f"{report.file} has {counted(len(report.problems), 'problem')} and {counted(len(report.warnings), 'warning')}."
    )
