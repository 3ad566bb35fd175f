"""`/metrics`, for Prometheus. The figures come from the database, so any one server speaks for the whole deployment."""

import hmac
from collections.abc import Iterable
from typing import Any

from fastapi import APIRouter, Request, Response

from counterfoil.core.principal import require_operator
from counterfoil.server.auth.authentication import Admitter
from counterfoil.store.resources import metrics

routes = APIRouter(tags=["metrics"])

# What each says, and its labels besides the tenant.
_FAMILIES = {
    "runs_queued": ("Runs that wait for a worker.", ["graph"]),
    "runs_running": ("Runs that a worker has.", ["graph"]),
    "queue_age_seconds": ("How long the oldest queued run has waited.", ["graph"]),
    "approvals_waiting": ("Approvals that are pending.", []),
    "approvals_waiting_age_seconds": ("The age of the oldest.", []),
    "calls_doubtful": ("Pending approvals of calls that may already have been sent.", []),
    "calls_doubtful_age_seconds": ("The age of the oldest.", []),
    "questions_waiting": ("Questions that are pending.", []),
    "questions_waiting_age_seconds": ("The age of the oldest.", []),
    "effects_unknown": ("Effects whose outcome is unknown.", []),
    "effects_unknown_age_seconds": ("The age of the oldest.", []),
    "effects_accepted": ("Effects that a service has accepted and not yet finished.", []),
    "effects_accepted_age_seconds": ("The age of the oldest.", []),
    "undos_stuck": ("Effects that still stand, because their undo was refused.", []),
    "signals_awaited": ("Calls of wait_for that are waiting.", []),
    "timers_waiting": ("Calls of sleep that are waiting.", []),
    "timers_overdue": ("Timers and timeouts that are due, and whose runs have not been woken.", []),
    "timers_overdue_age_seconds": ("How late the oldest is.", []),
    "notices_waiting": ("Notices that are yet to be sent.", ["channel"]),
    "notices_waiting_age_seconds": ("The age of the oldest.", ["channel"]),
    "notices_failing": ("Those of them whose service failed at the last attempt.", ["channel"]),
    "cost_today_dollars": ("What models have cost since midnight, UTC.", []),
    "amount_today": ("The amounts of effects since midnight, UTC.", []),
    "gate_failures": ("Values that have failed a contract.", ["contract"]),
}


class _Collected:
    def __init__(self, figures: Iterable[metrics.Figure], tenant: str | None) -> None:
        self._figures, self._tenant = list(figures), tenant

    def collect(self) -> Iterable[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        for name, (text, labels) in _FAMILIES.items():
            kind = CounterMetricFamily if name == "gate_failures" else GaugeMetricFamily
            family = kind(f"counterfoil_{name}", text, labels=["tenant", *labels])
            found = [it for it in self._figures if it.name == name]
            for figure in found:
                family.add_metric(figure.labels, figure.value)
            if not (found or labels or self._tenant is None):
                family.add_metric([self._tenant], 0)
            yield family


@routes.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def get_metrics(request: Request) -> Response:
    """Of an operator's own tenant or, with `$COUNTERFOIL_METRICS_TOKEN` as a bearer token, of every one."""
    from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

    admitter: Admitter = request.app.state.admitter
    token, tenant = admitter.service.options.metrics_token, None
    given = request.headers.get("authorization", "").encode()
    if token is None or not hmac.compare_digest(given, f"Bearer {token.get_secret_value()}".encode()):
        by = (await admitter.admit(request)).by
        require_operator(by, "read the metrics")
        tenant = by.tenant
    collected = await admitter.service.read(lambda tx: _Collected(metrics.read(tx, tenant), tenant))
    return Response(generate_latest(collected), media_type=CONTENT_TYPE_PLAIN_0_0_4)
