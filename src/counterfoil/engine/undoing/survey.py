"""Works out what undoing a run or an effect would do. A preview and the request itself read the same survey."""

from collections.abc import Sequence
from dataclasses import dataclass

from counterfoil.core.effect import HOLDS_KEY
from counterfoil.core.errors import Conflict, CounterfoilError, Forbidden, InvalidInput, NotFound
from counterfoil.core.principal import OPERATOR, Principal, may_act_for
from counterfoil.core.run import LIVE, RunStatus
from counterfoil.core.values import digest
from counterfoil.gate.declare.catalog import Catalog
from counterfoil.gate.undo import steps
from counterfoil.gate.undo.steps import Step
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import ledger
from counterfoil.store.runs import queries, removed, runs
from counterfoil.store.runs.queries import EffectDetails, RunDetails
from counterfoil.store.schema import EffectRecord, RunRecord, filled
from counterfoil.store.undoing import reliance, undo_lists, undo_runs


@dataclass(frozen=True)
class Subject:
    """What a caller has asked to undo: all of a run's effects, or one of them."""

    run: RunDetails
    effect_id: str | None

    @classmethod
    def find(cls, tx: Tx, id: object, by: Principal) -> "Subject":
        if not isinstance(id, str):
            raise InvalidInput(f"Give the id of a run or an effect, such as `run.id`. Got a {type(id).__name__}.")
        try:
            effect = queries.find_own(tx, EffectDetails, id, by)
        except NotFound:
            try:
                return cls(queries.find_own(tx, RunDetails, id, by), None)
            except NotFound:
                raise NotFound(
                    f"There is no run or effect {id!r:.80}. Check the id, the tenant and the database."
                ) from None
        if effect.undoes is not None:
            raise InvalidInput(f"Effect {id} is itself an undo. To do effect {effect.undoes} again, start a run.")
        return cls(queries.get(tx, RunDetails, effect.run_id), effect.id)

    def standing(self, tx: Tx) -> list[EffectRecord]:
        """Return the effects in question that have happened or may have, newest first."""
        if self.effect_id is None and self.run.undoing is None:
            removed.require_runs(tx, self.run.forked_from or ())
            return undo_lists.standing(tx, self.run)
        ids = [self.effect_id] if self.effect_id else filled(self.run.undoing)["effects"]
        if self.effect_id is None:
            removed.require_runs(tx, [filled(self.run.undoing)["of"]])
        return [row for id in ids if (row := ledger.get(tx, id)).status in HOLDS_KEY]

    def is_covered_by(self, undo_run: RunRecord) -> bool:
        asked = filled(undo_run.undoing)
        return self.effect_id in asked["effects"] if self.effect_id else self.run.id in (asked["of"], undo_run.id)


def require_may_undo(by: Principal, run: RunRecord) -> None:
    """Refuse a thread's starter another user's run there, whose roles the undo would have."""
    if not may_act_for(by, run.requester):
        raise Forbidden(
            f"An undo acts as the user who asked for run {run.id}. Ask them, or someone with the role {OPERATOR!r}."
        )


@dataclass(frozen=True)
class Survey:
    subject: Subject
    steps: list[Step]
    without_undo: list[EffectRecord]
    shared: set[str]
    """The ids of the effects that another run was given as repeats."""
    ends: list[RunRecord]
    """The live runs that rely on what would be undone."""
    live: RunRecord | None
    """The thread's."""
    earlier: Sequence[RunRecord]
    """The thread's undo runs, newest first."""

    @classmethod
    def take(cls, tx: Tx, subject: Subject, catalog: Catalog | None) -> "Survey":
        """Survey a subject. Without a `catalog`, each effect counts as having an undo, and a worker sorts them out."""
        run = subject.run
        live = runs.live_run(tx, runs.with_thread(tx, run.id)[1])

        def planned(rows: Sequence[EffectRecord]) -> tuple[list[Step], list[EffectRecord]]:
            if catalog is None:
                return [Step(row, None) for row in rows], []
            found = steps.plan(catalog, rows, run.id)
            return [it for it in found if it.has_undo], [it.original for it in found if not it.has_undo]

        rows = subject.standing(tx)
        listed, left = planned(rows)
        ends = {it.id: it for step in listed for it in reliance.live_runs_on(tx, step.original)}
        if live is not None and live.id in ends and RunStatus.FAILED in (live.undo_on or ()):
            # It is about to fail, and its policy then asks for the rest. A thread has room for one undo's run.
            every = {row.id: row for row in (*rows, *undo_lists.standing(tx, live))}
            listed, left = planned(sorted(every.values(), key=lambda row: -filled(row.sent_at)))
            ends = {it.id: it for step in listed for it in reliance.live_runs_on(tx, step.original)}
        shared = {step.original.id for step in listed if reliance.is_shared(tx, step.original, run)}
        return cls(subject, listed, left, shared, [*ends.values()], live, undo_runs.of_thread(tx, run.thread_id))

    @property
    def effect_ids(self) -> list[str]:
        return [step.original.id for step in self.steps]

    @property
    def id(self) -> str:
        """A digest of all that a preview shows. It counts the earlier tries, so that no plan is carried out twice."""
        shown = [(it.original.id, it.undo and (it.undo.name, it.undo.version)) for it in self.steps]
        others = sorted(self.shared), sorted(it.id for it in self.ends), [it.id for it in self.without_undo]
        return digest(self.subject.run.id, shown, others, len(self.earlier))[:32]

    def answered_by(self, plan: str | None) -> RunRecord | None:
        """Return the undo's run that has done what is asked for, or is doing it."""
        for run in self.earlier:
            asked = filled(run.undoing)
            is_doing = run.status in LIVE and set(self.effect_ids) <= set(asked["effects"])
            has_done = run.status == RunStatus.SUCCEEDED and not self.steps
            if (plan is not None and asked["plan"] == plan) or (
                (is_doing or has_done) and self.subject.is_covered_by(run)
            ):
                return run
        return None

    def refusal(self, by: Principal) -> CounterfoilError | None:
        """Return why this caller cannot have it undone now."""
        try:
            for run in (self.subject.run, *(it for it in self.ends if it.thread_id == self.subject.run.thread_id)):
                require_may_undo(by, run)
        except Forbidden as error:
            return error
        if not self.steps:
            names = ", ".join(dict.fromkeys(row.name for row in self.without_undo))
            why = f"Nothing is declared to undo {names}. Declare that with effect(undoes=...)." if names else ""
            return Conflict(f"There is nothing to undo. {why or 'No such effect stands.'}", code="nothing_to_undo")
        if self.shared and OPERATOR not in by.roles:
            return Forbidden(f"{reliance.SHARED} Ask someone with the role {OPERATOR!r}.")
        if problem := next((step.obstacle for step in self.steps if step.obstacle), None):
            return Conflict(problem.message, code=problem.code)
        if self.live is not None and all(self.live.id != it.id for it in self.ends):
            return Conflict(
                f"Thread {self.subject.run.thread!r} is busy: run {self.live.id} is {self.live.status}. Let it finish, "
                "or cancel it.",
                code="thread_busy",
            )
        return None
