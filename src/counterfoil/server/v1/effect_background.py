"""What a person needs around an effect in order to settle it, or to see how it was settled."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from counterfoil.core.effect import EffectStatus, Ending
from counterfoil.core.principal import OPERATOR, may_act_for
from counterfoil.core.run import WaitKind
from counterfoil.core.values import moment
from counterfoil.gate.declare.definition import Definition
from counterfoil.server.http.routing import CallerDep, Name, PlainJson, ServiceDep, router
from counterfoil.server.service import Service
from counterfoil.server.v1 import permissions
from counterfoil.store.db.database import off_loop
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import runs, waits
from counterfoil.store.runs.queries import EffectDetails
from counterfoil.store.schema import EffectRecord, filled
from counterfoil.store.streams import events

routes = router("v1", "/v1")

Said = Literal["applied", "never_applied", "declined", "dismissed"]

_SAID: dict[str, Said] = {
    "effect.committed": "applied",
    "effect.not_applied": "never_applied",
    "effect.failed": "declined",
    "undo.dismissed": "dismissed",
}


class Settlement(BaseModel):
    said: Said
    by: str
    reason: str | None
    at: datetime


class StuckUndo(BaseModel):
    run_id: str = Field(description="The run that last tried.")
    why: str | None = Field(description="Null for a caller who may not read that run.")


class EffectBackground(BaseModel):
    result_schema: dict[str, Any] | None = Field(
        description="Null if this server lacks its code, or its type has none."
    )
    settlements: list[Settlement] = Field(description="What operators have said of it, oldest first.")
    is_refused: bool = Field(description="Whether it failed because its service declined it.")
    is_contradicted: bool = Field(description="Whether its service has since said something else than its outcome.")
    is_to_be_resent: bool = Field(description="Whether it is known that its last attempt did not happen.")
    accepted_until: datetime | None = Field(description="When an accepted one becomes unknown.")
    stuck_undo: StuckUndo | None
    may_undo: bool = Field(description="Whether it has an undo, for which the caller may ask.")


async def definition_of(service: Service, effect: EffectRecord) -> Definition | None:
    await service.make_graph_of(effect.run_id)
    return await off_loop(service.graphs.catalog.find, effect)


@routes.get("/effects/{id}/background", response_model=EffectBackground)
async def get_effect_background(service: ServiceDep, caller: CallerDep, id: Name) -> PlainJson:
    """For whoever may read the effect."""
    effect, is_whole = await permissions.readable(service, caller, EffectDetails, id)
    definition, by = await definition_of(service, effect), caller.by
    has_undo = bool(effect.had_undo or (definition and definition.undo))

    def stuck_undo(tx: Tx) -> StuckUndo | None:
        wait = next((it for it in waits.for_subject(tx, effect.id) if it.kind == WaitKind.STUCK_UNDO), None)
        if wait is None:
            return None
        may_read = OPERATOR in by.roles or (is_whole and by.id == effect.starter and wait.thread_id == effect.thread_id)
        tried = events.after(tx, wait.thread_id, 0, run_id=wait.run_id) if may_read else []
        whys = [it.data["message"] for it in tried if it.kind == "undo.stuck" and it.data["effect"] == effect.id]
        return StuckUndo(run_id=wait.run_id, why=whys[-1] if whys else None)

    def read(tx: Tx) -> EffectBackground:
        return EffectBackground(
            result_schema=definition.result.schema_for_people() if definition else None,
            settlements=[
                Settlement(said=_SAID[it.kind], by=it.data["by"], reason=it.data.get("reason"), at=it.at)
                for it in events.findings(tx, effect, *_SAID)
                if events.is_by_operator(it.data)
            ],
            is_refused=effect.ending == Ending.DECLINED and not events.who_failed(tx, effect),
            is_contradicted=events.was_contradicted(tx, effect),
            is_to_be_resent=effect.status == EffectStatus.UNKNOWN and effect.known_not_applied,
            accepted_until=moment(filled(effect.accepted_until)) if effect.status == EffectStatus.ACCEPTED else None,
            stuck_undo=stuck_undo(tx),
            may_undo=has_undo and is_whole and may_act_for(by, runs.get(tx, effect.run_id).requester),
        )

    return PlainJson(await service.read(read))
