"""Reading what has come of some approvals, in the same few queries however many they are."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from sqlalchemy import or_, select

from counterfoil.core.approval import ApprovalStatus
from counterfoil.core.effect import Ending
from counterfoil.store.db.transaction import Tx
from counterfoil.store.schema import ApprovalRecord, EffectRecord, approvals, effects
from counterfoil.store.streams import events


class Aftermath:
    """Each property is read when it is first needed, so pending approvals cost no query."""

    def __init__(self, tx: Tx, of: Sequence[ApprovalRecord]) -> None:
        self._tx, self._approvals = tx, of

    def _with_status(self, *statuses: ApprovalStatus) -> list[ApprovalRecord]:
        return [it for it in self._approvals if it.status in statuses]

    @cached_property
    def effects(self) -> dict[str, EffectRecord]:
        """By id, the effects of those that are used or void, and the effects that doubtful calls may repeat."""
        ids = {it.effect_id for it in self._with_status(ApprovalStatus.USED, ApprovalStatus.VOID)}
        ids |= {sent["id"] for it in self._approvals for sent in it.already_sent}
        return {it.id: it for it in self._tx.records(EffectRecord, select(effects).where(effects.c.id.in_(ids)))}

    @cached_property
    def failed_by(self) -> dict[str, str]:
        """By an effect's id, the operator who resolved it as not done."""
        return events.who_failed_each(self._tx, [it for it in self.effects.values() if it.ending == Ending.DECLINED])

    @cached_property
    def contradicted(self) -> set[str]:
        """The ids of the effects whose service has since said something else than their outcome."""
        return events.contradicted_in(self._tx, {it.run_id for it in self.effects.values()})

    @cached_property
    def successors(self) -> dict[str, str]:
        """By a void approval's id, the one that replaces it, or else the next that was asked for its effect."""
        voids = self._with_status(ApprovalStatus.VOID)
        is_related = or_(
            approvals.c.replaces.in_([it.id for it in voids]), approvals.c.effect_id.in_([it.effect_id for it in voids])
        )
        query = select(*approvals.c["id", "effect_id", "replaces", "created_at"]).order_by(approvals.c.created_at)
        rows = self._tx.all(query.where(approvals.c.run_id.in_({it.run_id for it in voids}), is_related))
        replacing, of_effect = {it.replaces: it.id for it in reversed(rows)}, defaultdict(list)
        for row in rows:
            of_effect[row.effect_id].append(row)

        def successor(void: ApprovalRecord) -> str | None:
            later = (it.id for it in of_effect[void.effect_id] if void.effect_id and it.created_at > void.created_at)
            return replacing.get(void.id) or next(later, None)

        return {void.id: id for void in voids if (id := successor(void))}

    @cached_property
    def runs_awaiting_budget(self) -> set[str]:
        ours = approvals.c.run_id.in_({it.run_id for it in self._with_status(ApprovalStatus.APPROVED)})
        is_pending = approvals.c.status == ApprovalStatus.PENDING, approvals.c.effect_id.is_(None)
        return {row.run_id for row in self._tx.all(select(approvals.c.run_id).where(ours, *is_pending))}
