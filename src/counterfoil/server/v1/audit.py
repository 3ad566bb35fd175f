"""The audit export, streamed."""

from collections.abc import AsyncIterator
from itertools import islice
from typing import Annotated

from fastapi import Query
from fastapi.responses import StreamingResponse

from counterfoil.core.errors import Forbidden
from counterfoil.core.principal import AUDITOR, OPERATOR, reads_whole_ledger
from counterfoil.runtime.admin import audit_export
from counterfoil.server.auth.recheck import Recheck
from counterfoil.server.http.routing import CallerDep, ServiceDep, router
from counterfoil.server.v1.ledger import Period
from counterfoil.store.db.database import off_loop
from counterfoil.store.effects import audit

routes = router("v1", "/v1")

_LINES = 200  # Sent at a time.
_MEDIA_TYPES = {"jsonl": "application/jsonl", "csv": "text/csv"}


class Export(Period):
    format: audit_export.Format = "jsonl"


@routes.get(
    "/audit",
    response_class=StreamingResponse,
    responses={200: {"content": {it: {"schema": {"type": "string"}} for it in _MEDIA_TYPES.values()}}},
)
async def export_audit(service: ServiceDep, caller: CallerDep, query: Annotated[Export, Query()]) -> StreamingResponse:
    """For an auditor or an operator. If the export cannot be finished, the connection is cut."""
    if not reads_whole_ledger(caller.by):
        raise Forbidden(f"Only someone with the role {AUDITOR!r} or {OPERATOR!r} can export the audit.")
    entries = await off_loop(audit.entries, service.db, caller.by.tenant, *query.bounds())
    lines, recheck = audit_export.lines(entries, query.format), Recheck(caller)

    async def pieces() -> AsyncIterator[bytes]:
        while piece := await off_loop(lambda: b"".join(islice(lines, _LINES))):
            await recheck()
            await service.read(caller.require_key)
            yield piece

    headers = {"Content-Disposition": f'attachment; filename="audit.{query.format}"', "Cache-Control": "no-store"}
    return StreamingResponse(pieces(), headers=headers, media_type=_MEDIA_TYPES[query.format])
