"""What the doctor found, and how it is printed. The fields of these records are those of `--json`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from counterfoil.cli.output.terminal import line, table
from counterfoil.cli.output.wording import counted

Topic = Literal["setting", "version", "difference", "unseen"]
IF_SLOW = "Wait for nothing at import, or raise --timeout."


@dataclass(frozen=True)
class Finding:
    topic: Topic
    subject: str
    message: str
    cure: str
    problem: bool = False
    """Whether it has to be mended before the project is served."""


@dataclass
class Part:
    """Something that a server loads when it starts."""

    kind: str
    name: str
    target: str | None = None
    error: str | None = None
    cure: str | None = None
    printed: str = ""
    """The end of what it printed while it loaded."""

    @property
    def title(self) -> str:
        return f"graph {self.name}" if self.kind == "graph" else self.name


@dataclass
class Tool:
    name: str
    kind: Literal["effect", "calls_effects", "read", "subagents", "plain"]
    defined: str
    """A file and line of the project, or a library's name."""
    effects: list[str]
    used_in: list[str]
    """Paths that begin with a graph's name. There are none if the tool exists, but no graph was seen to reach it."""


@dataclass
class Report:
    parts: list[Part] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    tools: list[Tool] = field(default_factory=list)

    @property
    def problems(self) -> int:
        return sum(it.error is not None for it in self.parts) + sum(it.problem for it in self.findings)


_OTHER_TOOLS = {
    "effect": "Effects",
    "calls_effects": "Tools that call effects",
    "read": "MCP tools that are listed as reads",
    "subagents": "Tools that run a graph",
}


def some(names: Sequence[str], most: int) -> str:
    """Return the first few names as a list in words, with a count of the rest."""
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def draw(report: Report) -> None:
    line(("What loads", "bold"))
    for part in report.parts:
        state = ("ok    ", "green") if part.error is None else ("FAILS ", "red")
        line("  ", state, part.title, (f"  {part.target}" if part.target else "", "dim"))
        if part.error is not None:
            line("        ", " ".join(part.error.split()))
        if part.cure:
            line("        ", ("Cure: ", "dim"), part.cure)
        for printed in part.printed.split("\n") if part.printed else ():
            line(("        > ", "dim"), printed)
    _section(report, "Settings", "setting", "All are supported.")
    _section(report, "Versions", "version", "None clash.")
    _section(report, "What will differ", "difference", "Nothing was found.")
    plain = [it for it in report.tools if it.kind == "plain"]
    _draw_tools(plain, report.tools)
    _section(report, "Where tools may have been missed", "unseen", None)
    line()
    summary = f"{counted(report.problems, 'problem')}. Tools that are not effects: {len(plain)} of {len(report.tools)}."
    line((summary, "red" if report.problems else "green"))


def _section(report: Report, title: str, topic: Topic, if_none: str | None) -> None:
    found = sorted((it for it in report.findings if it.topic == topic), key=lambda it: not it.problem)
    if found or if_none:
        line()
        line((title, "bold"))
    for it in found:
        line("  ", ("Problem: ", "red") if it.problem else "", " ".join(it.message.split()))
        line("    ", ("Cure: ", "dim"), it.cure)
    if not found and if_none:
        line("  ", if_none)


def _draw_tools(plain: list[Tool], tools: list[Tool]) -> None:
    line()
    line(("Tools that are not effects", "bold"))
    if plain:
        rows = [(f"  {it.name}", it.defined, some(it.used_in, 3) or "no graph that was seen") for it in plain]
        table(["  TOOL", "DEFINED", "USED IN"], rows)
        line("  Each can run twice after a crash or a retry. That is harmless if it only reads.")
        line("    ", ("Cure: ", "dim"), "Put @effect on those that pay, send or delete, or wrap them in effect(...).")
    else:
        line("  None was found.")
    for kind, label in _OTHER_TOOLS.items():
        if names := sorted({it.name for it in tools if it.kind == kind}):
            line(f"  {label}: {', '.join(names)}.")
    line(("  Only tools are listed. A node's own code can also run twice.", "dim"))
