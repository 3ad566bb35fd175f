"""Reads what a provider said of a call's usage, where its client passes on too little to price it.

This is the one module that uses these clients' private names. Where a release lacks one, the tap is left out and the
client's own counts are used. `tests/graph/metering/test_cost.py` fails then.
"""

import sys
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, closing
from functools import wraps
from typing import Any

from langchain_core.messages import BaseMessage

from counterfoil.gate.leg import active_leg
from counterfoil.graph.metering.token_counts import Report, report_in

_KEY = "counterfoil_reports"
_tapped: set[str] = set()
_tapping = threading.Lock()


def tap_langchains_clients() -> None:
    """Have the clients that are imported put the provider's reports on their messages, for `take_reports`."""
    for module, tap in _TAPS.items():
        if module not in _tapped and module in sys.modules:
            with _tapping:
                if module not in _tapped and tap(sys.modules[module]):
                    _tapped.add(module)


def take_reports(message: BaseMessage) -> list[Report]:
    """Take the reports off the message, so that its reader gets it as the client made it."""
    return list(message.response_metadata.pop(_KEY, ()))


def _attach(message: BaseMessage | None, response: Any) -> None:
    if message is not None and active_leg() is not None and (report := report_in(response)):
        message.response_metadata[_KEY] = [report]  # Lists are joined when chunks are added up.


def _tap_anthropic(module: Any) -> bool:
    """Tap Anthropic's client, whose streams leave out how long a cache write lasts, the speed and the web searches."""
    name, client = "_make_message_chunk_from_anthropic_event", getattr(module, "ChatAnthropic", None)
    if (original := getattr(client, name, None)) is None:
        return False

    @wraps(original)
    def converting(self: Any, event: Any, *given: Any, **named: Any) -> Any:
        converted = original(self, event, *given, **named)
        if event.type in ("message_start", "message_delta"):
            _attach(converted[0], event)
        return converted

    setattr(client, name, converting)
    return True


def _tap_google(module: Any) -> bool:
    """Tap Google's client, which leaves out the tier, and which tokens are of audio or images."""
    if (original := getattr(module, "_response_to_result", None)) is None:
        return False

    @wraps(original)
    def converting(response: Any, *given: Any, **named: Any) -> Any:
        result = original(response, *given, **named)
        _attach(result.generations[0].message if result.generations else None, response)
        return result

    module._response_to_result = converting
    return True


_TAPS = {"langchain_anthropic.chat_models": _tap_anthropic, "langchain_google_genai.chat_models": _tap_google}


class _Stream:
    """Gives a bare generator the shape that `tap_stream` needs."""

    def __init__(self, source: Any) -> None:
        self._iterator = source

    def __iter__(self) -> Any:
        return self._iterator

    def __aiter__(self) -> Any:
        return self._iterator

    def __next__(self) -> Any:
        return next(self._iterator)

    def __anext__(self) -> Any:
        return anext(self._iterator)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)


def make_streams_tappable(client: Any) -> None:
    """Wrap the streams of this one client, if it is Google's, when they are opened in a run."""
    if not type(client).__module__.startswith("google.genai") or "generate_content_stream" in vars(client.models):
        return
    stream, astream = client.models.generate_content_stream, client.aio.models.generate_content_stream

    def streaming(**request: Any) -> Any:
        source = stream(**request)
        return _Stream(source) if active_leg() else source

    async def astreaming(**request: Any) -> Any:
        source = await astream(**request)
        return _Stream(source) if active_leg() else source

    client.models.generate_content_stream, client.aio.models.generate_content_stream = streaming, astreaming


def tap_stream(stream: Any, on_event: Callable[[Any], None], on_end: Callable[[], None]) -> bool:
    """Listen to a stream of OpenAI's or Anthropic's client, or to a `_Stream`. Return False for anything else."""

    def events(source: Any) -> Iterator[Any]:
        try:
            with closing(source):
                for event in source:
                    on_event(event)
                    yield event
        finally:
            on_end()

    async def aevents(source: Any) -> AsyncIterator[Any]:
        try:
            async with aclosing(source):
                async for event in source:
                    on_event(event)
                    yield event
        finally:
            on_end()

    source = getattr(stream, "_iterator", None)
    if not (hasattr(source, "close") or hasattr(source, "aclose")):
        return False
    stream._iterator = aevents(source) if isinstance(source, AsyncIterator) else events(source)
    return True
