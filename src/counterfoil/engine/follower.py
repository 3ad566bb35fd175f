"""Following a thread's events as they are written, by any process."""

from collections.abc import AsyncGenerator, Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any, Protocol

from pydantic_core import from_json

from counterfoil.core.run import Event
from counterfoil.core.tokens import Audience, Token, TokenCursor, attempt_of
from counterfoil.core.values import moment
from counterfoil.engine.notifier import Listener, News
from counterfoil.engine.worker import Worker
from counterfoil.store.db.database import off_loop
from counterfoil.store.db.transaction import Tx
from counterfoil.store.streams import events, topics
from counterfoil.store.streams.events import TokenRow
from counterfoil.store.streams.topics import Topic


class Reader(Protocol):
    """Someone who can lose their access while they follow."""

    @property
    def topics(self) -> Sequence[Topic]: ...

    def require_key(self, tx: Tx) -> None: ...

    async def wait(self, listener: Listener) -> News: ...


async def follow(
    worker: Worker[Any], thread_id: int, after: int, after_token: int, reader: Reader | None = None
) -> AsyncGenerator[Event, None]:
    """Yield a thread's events past the `seq` `after`, and in their places its tokens past the number `after_token`."""
    cursor, row_id, run_id = TokenCursor(after_token), 0, None

    def read(tx: Tx) -> tuple[Sequence[Event | TokenRow], bool]:
        if reader is not None:
            reader.require_key(tx)
        return events.with_tokens(tx, thread_id, after, row_id)

    def shown(tokens: Iterator[Token], at: datetime) -> Iterator[Event]:
        for number, kind, data in tokens:
            yield Event(after, kind, from_json(data) | {"number": number, "attempt": attempt_of(number)}, run_id, at)

    await off_loop(worker.db.write, partial(events.mark_followed, thread_id=thread_id))
    watched = topics.thread(thread_id), *(reader.topics if reader else ())
    with worker.notifier.watching(*watched, tokens_for=Audience(thread_id, are_followers=True)) as listener:
        is_behind = True
        while not worker.is_closing:
            page, is_behind = await off_loop(worker.db.read, read) if is_behind else ((), False)
            for it in page:
                if isinstance(it, TokenRow):
                    row_id, run_id = it.id, it.run_id
                    for event in shown(cursor.from_row(it.data), moment(it.at)):
                        yield event
                else:
                    after = it.seq
                    cursor.interrupt()
                    yield it
            if not is_behind:
                for event in shown(cursor.from_memory(listener.tokens), datetime.now(UTC)):
                    yield event
            else:
                listener.wake()
            is_behind = bool(await (reader.wait(listener) if reader else listener.wait()))
