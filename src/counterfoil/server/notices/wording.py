"""What a notice says. Every word that is not written here passes through `inert`."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import tzinfo
from typing import Any, NamedTuple

from counterfoil.core.notice import NoticeKind
from counterfoil.core.values import moment
from counterfoil.graph.checkpoint.codec import CODEC
from counterfoil.server.notices.plain_text import inert
from counterfoil.store.streams.notices import Subject

LISTED = 5
"""How many items a digest describes."""
_WIDTHS, _NAME_WIDTH = (400, 160, 60, 24), 40


class _Words(NamedTuple):
    page: str
    one: str
    several: str


_WORDS = {
    NoticeKind.UNKNOWN: _Words("effect", "Check whether this happened", "{} actions may or may not have happened"),
    NoticeKind.STUCK: _Words("stuck", "This could not be undone", "{} actions could not be undone"),
    NoticeKind.DOUBTFUL: _Words("approval", "This may have been done already", "{} actions may have been done already"),
    NoticeKind.REMINDER: _Words("approval", "An approval expires soon", "{} approvals expire soon"),
    NoticeKind.APPROVAL: _Words("approval", "Approval needed", "{} approvals needed"),
    NoticeKind.QUESTION: _Words("question", "A question needs an answer", "{} questions need an answer"),
}


class Paragraph(NamedTuple):
    lines: list[str]
    link: str
    label: str = "Open it"


class Message(NamedTuple):
    title: str
    paragraphs: list[Paragraph]
    topic: str = ""
    """What a mail's subject adds to the title, so that one mail can be told from the next."""


@dataclass(frozen=True)
class Digest:
    """All that one message tells of, which may be a single item."""

    console: str
    counts: Counter[NoticeKind]
    listed: Sequence[Subject]
    run_id: str | None
    """The run, if they are all of one."""
    names_tenants: bool
    has_arguments: bool

    def wordings(self, zone: tzinfo) -> Iterator[Message]:
        """Yield ever shorter messages, for a service to take the first that fits. Each has a link."""
        total, kind = self.counts.total(), self.listed[0].kind
        if total == 1:
            [only], title = self.listed, _WORDS[kind].one
            for width in _WIDTHS:
                yield Message(title, [self._item(only, width, zone)], _about(only, 100))
            for width in _WIDTHS[2:]:
                yield Message(title, [Paragraph([_about(only, width)], self._link(only))])
            yield Message(title, [Paragraph([], self._link(only))])
            return
        title = (_WORDS[kind].several if len(self.counts) == 1 else "{} things are waiting for you").format(total)
        inbox = f"{self.console}#/inbox{f'?run={self.run_id}' if self.run_id else ''}"
        for count in range(len(self.listed), -1, -1):
            rest = [f"And {total - count} more."] if 0 < count < total else []
            items = [self._item(it, _WIDTHS[1], zone) for it in self.listed[:count]]
            yield Message(title, [*items, Paragraph(rest, inbox, f"See all {total}")])

    def _item(self, subject: Subject, width: int, zone: tzinfo) -> Paragraph:
        lines = [f"{_WORDS[subject.kind].one}:"] if len(self.counts) > 1 else []
        lines.append(_about(subject, width))
        if self.has_arguments and (details := _details(subject)):
            lines.append(f"Details: “{inert(details, width)}”")
        if self.names_tenants:
            lines.append(f"For “{inert(subject.tenant, _NAME_WIDTH)}”")
        if subject.expires_at is not None:
            expiry = moment(subject.expires_at).astimezone(zone)
            lines.append(f"Decide by {expiry.day} {expiry:%B, %H:%M %Z}.")
        return Paragraph(lines, self._link(subject))

    def _link(self, subject: Subject) -> str:
        return f"{self.console}#/inbox/{_WORDS[subject.kind].page}/{subject.id}"


def trial(console: str) -> Message:
    lines = ["Notices can reach you here. This one needs nothing from you."]
    return Message("A test notice", [Paragraph(lines, f"{console}#/inbox", "Open the inbox")])


def _about(subject: Subject, width: int) -> str:
    if subject.kind == NoticeKind.QUESTION:
        return "An agent is waiting to be told how to go on."
    if subject.name is None:
        return "An agent has used up its budget, and asks for more."
    return f"“{inert(subject.summary or subject.name.replace('_', ' ').capitalize(), width)}”"


def _details(subject: Subject) -> str:
    """Return an effect's arguments or a question's own words. The user's class of a question may be missing here."""
    value: Any = subject.arguments
    if subject.question is not None:
        with suppress(Exception):
            value = CODEC.unpack(subject.question)
    if isinstance(value, dict):
        return ", ".join(f"{name}: {_spelled(it)}" for name, it in value.items())
    return "" if value is None else _spelled(value)


def _spelled(value: Any) -> str:
    with suppress(TypeError, ValueError):
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return str(value)
