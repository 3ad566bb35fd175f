"""Sending what the outbox holds, signed to the Standard Webhooks specification.

Each is sent at least once, under the same `webhook-id`. Redirects are not followed and proxies are not used, so
a request goes only to a host that the operator listed.
"""

import asyncio
import logging
import re
from collections import Counter
from collections.abc import Iterable
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import cached_property, partial
from typing import Any

import httpx
from standardwebhooks import Webhook

from counterfoil.core.effect import EffectStatus
from counterfoil.core.errors import InvalidInput, Unavailable
from counterfoil.core.values import moment
from counterfoil.engine.slots import guarded
from counterfoil.graph.streaming import plain_json, sdk_json
from counterfoil.server.sdk import responses
from counterfoil.server.service import Service
from counterfoil.store.effects import ledger
from counterfoil.store.schema import WebhookRecord
from counterfoil.store.streams import outbox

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
    """Refuse a caller's address unless its host is listed. One listed without a port has the allowed or usual ones."""
    policy = service.server_manifest.webhooks.url
    try:
        url = httpx.URL(address)
        host, port = url.raw_host.decode(), _USUAL_PORTS[url.scheme]
        port = port if url.port is None else url.port
    except (httpx.InvalidURL, KeyError, ValueError):
        raise InvalidInput("webhook: It must be a whole address that begins with http:// or https://.") from None
    host = f"[{host}]" if ":" in host else host
    names = {f"{host}:{port}", *([host] if port in (policy.allowed_ports or _USUAL_PORTS.values()) else [])}
    listed = [entry.lower().replace("[", "[[]") for entry in (*service.options.webhook_hosts, *policy.allowed_domains)]
    is_listed = any(fnmatchcase(name, entry) for name in names for entry in listed)
    if service.server_manifest.http.disable_webhooks or not (_PLAIN_HOST.fullmatch(host) and is_listed):
        raise InvalidInput(
            f"webhook: This server sends nothing to {host}:{port}. Its operator can list that host in "
            "$COUNTERFOIL_WEBHOOK_HOSTS.",
            code="webhook_not_allowed",
        )
    if policy.require_https and url.scheme != "https":
        raise InvalidInput("webhook: This server sends only over https.", code="webhook_not_allowed")
    if len(address) > policy.max_url_length:
        raise InvalidInput(
            f"webhook: It is longer than {policy.max_url_length} characters.", code="webhook_not_allowed"
        )


def _receiver(address: str) -> str:
    """Return the address up to the end of its host and port, with the character after that."""
    return re.split(r"(?<=[^/:][/?#])", f"{address}/", maxsplit=1)[0]


def _hosts(addresses: Iterable[str]) -> str:
    """Return the addresses' hosts, for the log. The rest of an address may hold a token."""
    return ", ".join(sorted({httpx.URL(it).host for it in addresses}))


class Sender:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._endpoints = [str(url) for url in service.options.webhook_urls or ()]
        self._unlisted: set[str] = set()
        """The receivers of runs' own webhooks that this process has found that it may not send to."""
        self._run_headers = service.server_manifest.webhooks.filled_headers()
        """The project's headers, for runs' own webhooks."""
        secret = service.options.webhook_secret
        self._signer = Webhook(secret.get_secret_value()) if secret else None
        self._sending: dict[str, tuple[str, asyncio.Task[None]]] = {}
        """By the webhook's id, its receiver and the task that is sending it."""

    @cached_property
    def _client(self) -> httpx.AsyncClient:
        # The context reads $SSL_CERT_FILE, which `trust_env=False` would leave out along with the proxies.
        return httpx.AsyncClient(trust_env=False, timeout=_TIMEOUT_SECONDS, verify=httpx.create_ssl_context())

    def subscribe(self) -> None:
        """Put this server's URLs in the database. One that was given none leaves those that are there."""
        db = self._service.db
        if self._service.options.webhook_urls is not None:
            if dropped := db.write(partial(outbox.subscribe, urls=self._endpoints)):
                log.warning("Webhooks no longer go to %s, which $COUNTERFOIL_WEBHOOK_URLS leaves out.", _hosts(dropped))
        elif theirs := db.read(outbox.subscribed):
            log.warning(
                "Webhooks to %s are left to the servers that have $COUNTERFOIL_WEBHOOK_URLS. To stop them, set it to "
                "`none`.",
                _hosts(theirs),
            )

    async def send(self) -> None:
        with self._service.notifier.listening(outbox.DUE) as pause:
            while True:
                await guarded(self._begin_due, "look for webhooks")
                await pause()

    async def _begin_due(self) -> None:
        due = partial(outbox.due, limit=_AT_ONCE, busy=self._busy(), ours=self._endpoints, unlisted=[*self._unlisted])
        for row in await self._service.read(due):
            receiver = _receiver(row.url)
            if row.id not in self._sending and receiver not in self._busy() and len(self._sending) < _AT_ONCE:
                self._sending[row.id] = receiver, asyncio.create_task(self._attempt(row))

    def _busy(self) -> list[str]:
        attempts = Counter(receiver for receiver, _ in self._sending.values())
        return [receiver for receiver, count in attempts.items() if count >= _TO_ONE_RECEIVER]

    async def _attempt(self, row: WebhookRecord) -> None:
        try:
            await guarded(partial(self._deliver, row), "send a webhook")
        finally:
            del self._sending[row.id]
            self._service.notifier.notify_here(outbox.DUE)

    async def _deliver(self, row: WebhookRecord) -> None:
        write = self._service.write
        if row.subject_id is not None:  # A notice comes here only when nobody has sent it for a week.
            await write(partial(outbox.remove, id=row.id))
            return
        if (refusal := self._refusal(row)) is not None:
            await self._leave(row, refusal)
            return
        if not await write(partial(outbox.take, seen=row, seconds=1.5 * _TIMEOUT_SECONDS)):
            return
        try:
            payload = await self._payload(row)
            encode = sdk_json.dumps if row.kind == outbox.SDK_RUN_CLOSED else plain_json.dumps
            failure = None if payload is None else await self._post(row, encode(payload))
        except Unavailable:
            raise
        except Exception as error:  # Counted like any other failure, or it would be tried for ever.
            log.exception("Could not send the webhook %s", row.id)
            failure = type(error).__name__
        if failure is not None and row.attempts < len(_RETRY_SECONDS):
            await write(partial(outbox.postpone, id=row.id, seconds=_RETRY_SECONDS[row.attempts]))
            return
        if failure is not None:
            log.warning("Gave up on the webhook %s to %s: %s", row.id, _hosts([row.url]), failure)
        await write(partial(outbox.remove, id=row.id))

    def _refusal(self, row: WebhookRecord) -> str | None:
        """Return why this process may not send the webhook, or None if it may."""
        if row.kind != outbox.SDK_RUN_CLOSED:
            return None if row.url in self._endpoints else f"$COUNTERFOIL_WEBHOOK_URLS lacks {_hosts([row.url])}."
        try:
            require_listed(self._service, row.url)
        except InvalidInput as refusal:
            return refusal.message
        return None

    async def _leave(self, row: WebhookRecord, refusal: str) -> None:
        """Leave a webhook to a process with other settings, or drop it if none has come for it."""
        if row.due_at < await self._service.read(lambda tx: tx.now) - outbox.LEFT_TO_OTHERS:
            await self._service.write(partial(outbox.remove, id=row.id))
            log.warning("Dropped the webhook %s, which no server has sent in a week. %s", row.id, refusal)
        elif (receiver := _receiver(row.url)) not in self._unlisted:
            self._unlisted.add(receiver)
            log.warning("Left the webhook %s to another server. %s", row.id, refusal)

    async def _payload(self, row: WebhookRecord) -> Any:
        """Return the webhook's body, or None if it is no longer to be sent."""
        if row.kind == outbox.SDK_RUN_CLOSED:
            report = await responses.report_of_sdk_run(self._service, row.data["leg"])
            allowed = self._service.server_manifest.webhooks.allowed_fields
            return {key: value for key, value in report.items() if key in allowed} if report and allowed else report
        if row.kind == outbox.UNKNOWN:
            effect = await self._service.read(partial(ledger.get, effect_id=row.data["effect"]))
            if effect.status != EffectStatus.UNKNOWN:
                return None
        return {"type": row.kind, "timestamp": moment(row.created_at), "data": row.data}

    async def _post(self, row: WebhookRecord, body: bytes) -> str | None:
        """Sign and post a webhook. Return why that failed, or None if it did not."""
        id, now = f"msg_{row.id}", datetime.now(UTC)
        headers = {"content-type": "application/json", "webhook-id": id, "webhook-timestamp": str(int(now.timestamp()))}
        if row.kind == outbox.SDK_RUN_CLOSED:
            headers = self._run_headers | headers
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
