"""Sending one message to one address, through Apprise's plugin for its service.

The plugin is called directly, which leaves out Apprise's own retries and thread pools. Apprise and urllib3 log
addresses, which hold secrets, so what they log during a call is kept from the log and only read for the cause.
"""

import html
import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import tzinfo
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from apprise import Apprise, AppriseAsset, NotifyBase, NotifyFormat, OverflowMode

from counterfoil.server.notices.wording import Message, Paragraph

Wordings = Callable[[tzinfo], Iterable[Message]]

# Apprise waits 4 seconds. A slow service would then be sent the same notice again and again.
_READ_SECONDS = 15.0
_TITLE_SLACK = 16  # For what a plugin puts between the title and the body.
_LOGGERS = ("apprise", "urllib3.connection", "urllib3.connectionpool", "urllib3.poolmanager", "urllib3.util.retry")
_RECIPIENTS = ("to", "cc", "bcc")
_SOME = "Some of its recipients were refused."


class Outcome(NamedTuple):
    is_sent: bool
    problem: str | None = None
    """It quotes neither the address nor the service."""


class _Logged(NamedTuple):
    level: int
    text: str
    error: BaseException | None


_overheard: ContextVar[list[_Logged] | None] = ContextVar("overheard", default=None)


def _divert(record: logging.LogRecord) -> bool:
    if (heard := _overheard.get()) is not None:
        heard.append(_Logged(record.levelno, record.getMessage(), sys.exception()))
    return heard is None


@contextmanager
def _overhearing() -> Iterator[list[_Logged]]:
    """Divert what the libraries log in this thread. The project's own use of them is logged as ever."""
    for name in (*_LOGGERS, *(it for it in [*logging.root.manager.loggerDict] if it.startswith("apprise."))):
        logging.getLogger(name).addFilter(_divert)
    heard: list[_Logged] = []
    token = _overheard.set(heard)
    try:
        yield heard
    finally:
        _overheard.reset(token)


def _plugin(address: str, console: str) -> NotifyBase | None:
    # With no images, nobody's client fetches Apprise's from its host.
    images: dict[str, Any] = {"image_url_mask": "", "image_url_logo": "", "image_path_mask": False}
    names: dict[str, Any] = {"app_id": "Counterfoil", "app_desc": "Counterfoil", "app_url": console}
    return Apprise.instantiate(address, AppriseAsset(**images, **names, interpret_emojis=False, http_redirects=False))


def service_of(address: str) -> str | None:
    """Return a word for the address's service, or None if Apprise cannot use the whole address."""
    with _overhearing() as heard:
        try:
            plugin = _plugin(address, "")
        except Exception:  # Some plugins' parsers raise, and the error may quote the address.
            return None
    # A plugin drops a recipient that it cannot read, and goes on.
    if plugin is None or any(it.level == logging.WARNING and "invalid" in it.text.lower() for it in heard):
        return None
    mailboxes = (
        it for key, value in parse_qsl(address.partition("?")[2]) if key in _RECIPIENTS for it in value.split(",")
    )
    if _service(plugin) == "email" and not all(re.search(r"@.+\.", it) for it in mailboxes):  # These without a word.
        return None
    return _service(plugin)


def _service(plugin: NotifyBase) -> str:
    return type(plugin).__name__.removeprefix("Notify").lower()


def send(address: str, console: str, wordings: Wordings) -> Outcome:
    """Send the first of the wordings that the service has room for. This blocks, perhaps for long."""
    with _overhearing() as heard:
        try:
            plugin = _plugin(address, console)
            assert plugin is not None
            plugin.socket_read_timeout = max(plugin.socket_read_timeout, _READ_SECONDS)
            reached: list[object] = []
            vars(plugin)["mark_delivered"] = lambda key, *_, **__: reached.append(key)
            markup = plugin.resolve_format()
            title, body = _fitted(plugin, markup, wordings(plugin.tzinfo))
            if plugin.notify(body=body, title=title, body_format=markup, overflow=OverflowMode.UPSTREAM):
                return Outcome(True)
        except Exception as error:
            return Outcome(False, f"It could not be sent ({type(error).__name__}).")
    # To try again for one bad mailbox would flood the others.
    if reached or any(it.text.startswith("SMTP recipient") for it in heard):
        return Outcome(True, _SOME)
    return Outcome(False, _cause(heard))


def _cause(heard: list[_Logged]) -> str:
    for it in heard:
        if it.level >= logging.WARNING and it.error is not None:
            return f"The connection failed ({type(it.error).__name__})."
        if status := re.search(r"\berror=(\d{3})\b", it.text):
            return f"The service answered with the status {status[1]}."
    return "The service did not take it."


def _fitted(plugin: NotifyBase, markup: NotifyFormat, messages: Iterable[Message]) -> tuple[str, str]:
    """Return the title and body of the first message that fits, or else of the last. Apprise would cut the link."""
    for message in messages:
        title, paragraphs = message.title, message.paragraphs
        if message.topic and _service(plugin) == "email":
            title = f"{title}: {message.topic}"
        if len(title) > plugin.title_maxlen:
            first, *others = paragraphs
            title, paragraphs = "", [first._replace(lines=[f"{title}:", *first.lines]), *others]
        body = _body(paragraphs, markup)
        if 0 < plugin.body_max_line_count <= body.count("\n"):
            body = " ".join(body.split())
        shared = len(title) + _TITLE_SLACK if plugin.overflow_amalgamate_title else 0
        if shared + max(len(body), len(plugin.dialect_convert(body, markup))) <= plugin.body_maxlen:
            break
    return title, body


def _body(paragraphs: list[Paragraph], markup: NotifyFormat) -> str:
    def written(it: Paragraph) -> str:
        if markup == NotifyFormat.HTML:  # A mail's plain part is made from this, and keeps only the text of a link.
            link = f'{it.label}: <a href="{it.link}">{it.link}</a>'
            return f"<p>{'<br>'.join([*(html.escape(line, quote=False) for line in it.lines), link])}</p>"
        if markup == NotifyFormat.MARKDOWN:
            return "  \n".join([*it.lines, f"[{it.label}]({it.link})"])
        return "\n".join([*it.lines, f"{it.label}: {it.link}"])

    return "\n\n".join(map(written, paragraphs))
