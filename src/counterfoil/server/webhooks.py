"""Sending what the outbox holds, signed to the Standard Webhooks specification.

Each is sent at least once, under the same `webhook-id`. Redirects are not followed and proxies are not used, so
a request goes only to a host that the operator listed.
"""

import asyncio
import logging
import re
from collections import Counter
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import cached_property, partial
from typing import Any

import httpx
from standardwebhooks import Webhook

from counterfoil.core.effect import EffectStatus
from counterfoil.core.errors import InvalidInput, Unavailable
from counterfoil.core.values import moment
from counterfoil.graph import wire
from counterfoil.server.dispatcher import guarded
from counterfoil.server.service import Service
from counterfoil.store import ledger, outbox
from counterfoil.store.transaction import Row

log = logging.getLogger("counterfoil")

_TIMEOUT_SECONDS = 10.0
# Quick for a receiver that is restarting, and about a day in all for one that is down.
_RETRY_SECONDS = (1, 2, 5, 15, 60, 300, 1800, 3600, 7200, 18_000, 50_400)
# A slow receiver takes only its share, however many addresses it has.
_AT_ONCE, _TO_ONE_RECEIVER = 64, 4
_USUAL_PORTS = {"http": 80, "https": 443}
# A wildcard would match any text, and a resolver may read odd text as another name.
_PLAIN_HOST = re.compile(r"[\w.-]+|\[[0-9a-f:.]+\]")


def require_listed(service: Service, address: str) -> None:
    """For an address that a caller gave. A host that is listed without a port has only the usual ones."""
    policy = service.hosting.webhooks.url
    try:
        url = httpx.URL(address)
        host, port = url.raw_host.decode(), _USUAL_PORTS[url.scheme]
        port = port if url.port is None else url.port
    except (httpx.InvalidURL, KeyError, ValueError):
        raise InvalidInput("webhook: It must be a whole address that begins with http:// or https://.") from None
    host = f"[{host}]" if ":" in host else host
    names = {f"{host}:{port}", *([host] if port in (*_USUAL_PORTS.values(), *policy.allowed_ports) else [])}
    listed = [entry.lower().replace("[", "[[]") for entry in (*service.options.webhook_hosts, *policy.allowed_domains)]
    is_listed = any(fnmatchcase(name, entry) for name in names for entry in listed)
    if service.hosting.http.disable_webhooks or not (_PLAIN_HOST.fullmatch(host) and is_listed):
        raise InvalidInput(
            f"webhook: This server sends nothing to {host}:{port}. Its operator can list that host in "
            "$COUNTERFOIL_WEBHOOK_HOSTS.",
            code="webhook_not_allowed",
        )
    if policy.require_https and url.scheme != "https":
        raise InvalidInput("webhook: This server sends only over https.", code="webhook_not_allowed")


def _receiver(address: str) -> str:
    """As far as the end of its host and port, with the character after that."""
    return re.split(r"(?<=[^/:][/?#])", f"{address}/", maxsplit=1)[0]


class Sender:
    def __init__(self, service: Service, report_of_leg: Callable[[str], Awaitable[Any]]) -> None:
        self._service, self._report_of_leg = service, report_of_leg
        self._endpoints = [str(url) for url in service.options.webhook_urls]
        secret = service.options.webhook_secret
        self._signer = Webhook(secret.get_secret_value()) if secret else None
        self._sending: dict[str, tuple[str, asyncio.Task[None]]] = {}
        """By id, the receiver and the attempt."""

    @cached_property
    def _client(self) -> httpx.AsyncClient:
        # The context reads $SSL_CERT_FILE, which `trust_env=False` would leave out along with the proxies.
        return httpx.AsyncClient(trust_env=False, timeout=_TIMEOUT_SECONDS, verify=httpx.create_ssl_context())

    def subscribe(self) -> None:
        self._service.db.write(partial(outbox.subscribe, urls=self._endpoints))

    async def send(self) -> None:
        with self._service.bell.listening(outbox.MAIL) as pause:
            while True:
                await guarded(self._begin_due, "look for webhooks")
                await pause()

    async def _begin_due(self) -> None:
        for row in await self._service.read(partial(outbox.due, limit=_AT_ONCE, but_for=self._busy())):
            receiver = _receiver(row.url)
            if row.id not in self._sending and receiver not in self._busy() and len(self._sending) < _AT_ONCE:
                self._sending[row.id] = receiver, asyncio.create_task(self._attempt(row))

    def _busy(self) -> list[str]:
        attempts = Counter(receiver for receiver, _ in self._sending.values())
        return [receiver for receiver, count in attempts.items() if count >= _TO_ONE_RECEIVER]

    async def _attempt(self, row: Row) -> None:
        try:
            await guarded(partial(self._deliver, row), "send a webhook")
        finally:
            del self._sending[row.id]
            self._service.bell.ring(outbox.MAIL)

    async def _deliver(self, row: Row) -> None:
        write = self._service.write
        if not await write(partial(outbox.take, seen=row, seconds=1.5 * _TIMEOUT_SECONDS)):
            return
        try:
            payload = await self._payload(row)
            failure = None if payload is None else await self._post(row, wire.dumps(payload))
        except Unavailable:
            raise
        except Exception as error:  # Counted like any other failure, or it would be tried for ever.
            log.exception("Could not send the webhook %s", row.id)
            failure = type(error).__name__
        if failure is not None and row.attempts < len(_RETRY_SECONDS):
            await write(partial(outbox.postpone, id=row.id, seconds=_RETRY_SECONDS[row.attempts]))
            return
        if failure is not None:  # The address itself may hold a token.
            log.warning("Gave up on the webhook %s to %s: %s", row.id, httpx.URL(row.url).host, failure)
        await write(partial(outbox.remove, id=row.id))

    async def _payload(self, row: Row) -> Any:
        """None if it is no longer to be sent."""
        if row.kind == outbox.LEG:
            try:
                require_listed(self._service, row.url)
            except InvalidInput as refusal:
                log.warning("Dropped the webhook %s. %s", row.id, refusal)
                return None
            return await self._report_of_leg(row.data["leg"])
        if row.url not in self._endpoints:
            return None
        if row.kind == outbox.UNKNOWN:
            effect = await self._service.read(partial(ledger.get, effect_id=row.data["effect"]))
            if effect.status != EffectStatus.UNKNOWN:
                return None
        return {"type": row.kind, "timestamp": moment(row.created_at), "data": row.data}

    async def _post(self, row: Row, body: bytes) -> str | None:
        """Why it failed, if it did."""
        id, now = f"msg_{row.id}", datetime.now(UTC)
        headers = {"content-type": "application/json", "webhook-id": id, "webhook-timestamp": str(int(now.timestamp()))}
        if self._signer is not None:
            headers["webhook-signature"] = self._signer.sign(id, now, body.decode())
        try:
            # The reply's body is never read, so it can be neither large nor slow.
            async with (
                asyncio.timeout(_TIMEOUT_SECONDS),
                self._client.stream("POST", row.url, content=body, headers=headers) as reply,
            ):
                return None if reply.is_success or reply.status_code == 410 else f"status {reply.status_code}"
        except (httpx.HTTPError, TimeoutError) as error:
            return type(error).__name__
