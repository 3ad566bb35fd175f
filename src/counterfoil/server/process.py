"""A server's life: loading the project, listening, and draining when it is told to stop."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING

import uvicorn
from sse_starlette.sse import AppStatus
from starlette.applications import Starlette

from counterfoil.core import limits
from counterfoil.core.addresses import is_loopback
from counterfoil.core.errors import InvalidInput
from counterfoil.engine.slots import guarded
from counterfoil.gate.concurrency import in_thread
from counterfoil.policy.source import Given, Source
from counterfoil.runtime import local_client
from counterfoil.runtime.project.manifest import Project
from counterfoil.server import manifest, misspelt_settings
from counterfoil.server.auth import authentication
from counterfoil.server.auth.authentication import Admitter
from counterfoil.server.background import cron_scheduler
from counterfoil.server.background.webhooks import Sender
from counterfoil.server.http.custom_app import load_app
from counterfoil.server.http.local_requests import LocalRequests
from counterfoil.server.http.middleware import OuterMiddleware
from counterfoil.server.listener import listen, url_of
from counterfoil.server.options import Options
from counterfoil.server.service import Service
from counterfoil.server.workers.link import Link
from counterfoil.store.db.database import off_loop
from counterfoil.store.db.engines import URL
from counterfoil.store.db.notify import WORK
from counterfoil.store.resources import api_keys
from counterfoil.store.runs import workers

if TYPE_CHECKING:
    from counterfoil.server.notices.sender import NoticeSender

log = logging.getLogger("counterfoil")

# The end of the drain is kept for queueing the runs that are still in a step, and recording their sends.
_HANDING_BACK_SECONDS = 2.0
# After the drain: for the last replies, for a custom app's lifespan, and for a database that may be away.
_REPLIES_SECONDS, _LIFESPAN_SECONDS, _RELEASE_SECONDS = 1, 5, 2
# Longer than clients and proxies keep an idle connection, or one of them would send on it just as it is closed.
_IDLE_SECONDS = 75


def serve(
    project: Project,
    url: URL,
    policy: Given,
    options: Options,
    address: tuple[str, int],
    announce: Callable[[str, str], None],
    *,
    drives: bool,
) -> None:
    """Serve until SIGTERM or SIGINT. Once listening, call `announce` with the address and kind of authentication.

    A node may still be blocked in a thread when this returns, so the caller has to end the process.
    """
    if not drives:
        _require_postgres(url, "--no-worker")
    with _opened(project, url, policy, options, drives=drives) as (service, custom):
        kind, listener = _authentication(service, address[0]), listen(*address)
        listening = partial(announce, url_of(address[0], listener), kind)
        asyncio.run(_Server(service, custom, listening, project.root).serve([listener]))


def serve_supervised(
    project: Project, url: URL, policy: Given, options: Options, host: str, link: Link, on_started: Callable[[], None]
) -> None:
    """Serve the connections that a supervisor sends, as one of its workers."""

    def is_worth_repeating(record: logging.LogRecord) -> bool:
        return link.is_first or record.levelno > logging.WARNING

    def announce() -> None:
        log.removeFilter(is_worth_repeating)
        on_started()
        link.send("started", service.worker.owner.id, kind)

    if link.await_turn():
        log.addFilter(is_worth_repeating)
        with _opened(project, url, policy, options, link=link) as (service, custom):
            kind = _authentication(service, host)
            asyncio.run(_Server(service, custom, announce, project.root).serve([]))


def work(project: Project, url: URL, policy: Given, options: Options, announce: Callable[[], None]) -> None:
    """Run a worker. It is a server with no sockets, since the custom app's lifespan may open what graphs need."""
    _require_postgres(url, "A worker")
    with _opened(project, url, policy, options, listens=False) as (service, custom):
        asyncio.run(_Server(service, custom, announce, project.root).serve([]))


def _require_postgres(url: URL, what: str) -> None:
    if url.get_backend_name() != "postgresql":
        raise InvalidInput(f"{what} needs PostgreSQL. Give its URL in --db, or use plain `counterfoil serve`.")


@contextmanager
def _opened(
    project: Project,
    url: URL,
    policy: Given,
    options: Options,
    *,
    drives: bool = True,
    listens: bool = True,
    link: Link | None = None,
) -> Iterator[tuple[Service, Starlette | None]]:
    keys_of_file, warnings = manifest.read(project)
    for warning in (*warnings, *misspelt_settings.warnings()):
        log.warning("%s", warning)
    project.graph_name(next(iter(project.manifest.graphs), None))
    graphs = project.graphs()
    if graphs.memory_index:
        graphs.memory_index.load()
    auth = authentication.load_auth(project, keys_of_file.auth.path) if keys_of_file.auth else None
    custom = load_app(project, keys_of_file.http.app) if keys_of_file.http.app else None
    if (options.webhook_hosts or keys_of_file.webhooks.url.allowed_domains) and not options.webhook_secret:
        log.warning("Runs' own webhooks will go unsigned, since $COUNTERFOIL_WEBHOOK_SECRET is not set.")
    service = Service(
        url, graphs, Source(policy), options, keys_of_file, auth, drives=drives, listens=listens, link=link
    )
    try:
        yield service, custom
    except SystemExit:
        raise InvalidInput("The custom app's lifespan failed, as is shown above.", code="bad_project") from None
    finally:
        futures.wait([in_thread(service.worker.release)], _RELEASE_SECONDS)


def _notice_sender(service: Service, root: Path) -> "NoticeSender | None":
    options = service.options
    if not (options.notice_urls or options.notice_file):
        return None
    from counterfoil.server.notices import channels, sender  # Apprise takes a second to load.

    return sender.NoticeSender(service.db, channels.load(options, root), options.public_url)


def _authentication(service: Service, host: str) -> str:
    """Return how the server authenticates its callers, in words. With no way, it may serve only this machine."""
    kind = "the project's auth" if service.auth else "API keys" if service.db.read(api_keys.are_in_use) else None
    if service.sso:
        return f"single sign-on and {kind or 'API keys'}"
    if kind is None and not is_loopback(host):
        raise InvalidInput(
            f"With no authentication, anyone who reached {host or 'this machine'} could approve anything. Make an "
            "API key first with `counterfoil keys create`, set up single sign-on, or give langgraph.json an `auth`.",
            code="no_authentication",
        )
    return kind or "none, so this machine only"


class _Server(uvicorn.Server):
    def __init__(self, service: Service, custom: Starlette | None, announce: Callable[[], None], root: Path) -> None:
        self._notices = _notice_sender(service, root)
        self._admitter = Admitter(service)
        self._app = OuterMiddleware(self._admitter, custom)
        super().__init__(
            uvicorn.Config(
                self._app,
                interface="asgi3",
                http="h11",  # uvicorn would take httptools if it is installed, which reads headers of any size.
                lifespan="on",
                log_level="warning",
                timeout_graceful_shutdown=_REPLIES_SECONDS,
                timeout_keep_alive=_IDLE_SECONDS,
                ws_max_size=limits.BODY_BYTES,
            )
        )
        if service.options.log_format == "json":
            from counterfoil.server import json_logs

            json_logs.write_as_json()
        self._service, self._announce, self._is_hurried = service, announce, False
        self._stops_asked_by: set[str] = set()
        self._tasks: list[asyncio.Task[None]] = []
        # A stream that ends cleanly looks finished. One that is cut, as the process ends, is rejoined.
        AppStatus.disable_automatic_graceful_drain()  # type: ignore[no-untyped-call]
        logging.getLogger("uvicorn.error").addFilter(self._is_news)

    def _is_news(self, record: logging.LogRecord) -> bool:
        error = record.exc_info[1] if record.exc_info else None
        text = record.getMessage().rstrip()  # A lifespan's traceback comes as text.
        is_cut = isinstance(error, asyncio.CancelledError) or text.endswith(
            ("graceful shutdown exceeded", "CancelledError")
        )
        return not (is_cut or isinstance(error, TimeoutError))  # The last is a reader who stopped reading.

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.stop("a signal")

    def stop(self, asked_by: str) -> None:
        """Begin to drain, or hurry if asked again in the same way. One Ctrl-C reaches a supervised worker in two."""
        # Not uvicorn's `force_exit`, with which a custom app's lifespan would be cancelled and not closed.
        self._is_hurried |= asked_by in self._stops_asked_by
        self._stops_asked_by.add(asked_by)
        self.should_exit = True

    async def accept(self, connection: socket.socket) -> None:
        """Serve a connection that another process has accepted."""
        create: Callable[..., asyncio.Protocol] = self.config.http_protocol_class
        protocol = partial(create, config=self.config, server_state=self.server_state, app_state=self.lifespan.state)
        with suppress(OSError):  # Its client has left already.
            await asyncio.get_running_loop().connect_accepted_socket(protocol, connection)

    async def forget(self, worker_id: str) -> None:
        """Take a worker that has died off the register, and look for its runs."""
        leave = partial(workers.leave, owner=replace(self._service.worker.owner, id=worker_id))
        await guarded(partial(self._service.write, leave), "note that a worker has died")
        self._service.notifier.notify_here(WORK)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        service = self._service
        sender = Sender(service)
        await off_loop(sender.subscribe)
        if self._notices is not None:
            await off_loop(self._notices.subscribe)
        local_client.server = LocalRequests(service, self._app, self.lifespan.state)
        await super().startup(sockets)  # The custom app's lifespan may open what the graphs need.
        if service.link:
            await service.link.open(self, service.notifier.notify_here)
        self._tasks += await service.dispatcher.start()
        work = [service.loops.watch(), sender.send(), cron_scheduler.keep(service)]
        if self._admitter.sessions:
            work.append(self._admitter.sessions.sweep())
        if self._notices is not None:
            work.append(self._notices.send())
        self._tasks += map(asyncio.create_task, work)
        self._announce()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        worker, slots = self._service.worker, self._service.slots
        self._service.dispatcher.drain()
        if self._service.link:
            self._service.link.send("leaving")
        for server in self.servers:
            server.close()
        seconds = self._service.options.drain
        reserve = min(_HANDING_BACK_SECONDS, seconds / 2)
        await self._until(lambda: slots.is_idle or self._is_hurried, seconds - reserve)
        worker.hand_back()
        await self._until(lambda: slots.is_idle and not worker.heartbeat.is_sending, reserve)
        with suppress(TimeoutError):
            async with asyncio.timeout(_REPLIES_SECONDS + _LIFESPAN_SECONDS):
                await super().shutdown(sockets)

    @staticmethod
    async def _until(condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
