"""Takes one of the product's guards out, to show that the checker notices."""

from counterfoil.core.effect import EffectStatus
from counterfoil.gate.undo import replays
from counterfoil.store.effects import history
from counterfoil.store.undoing import undo_lists
from counterfoil.store.waiting import signals


def take_out(guard: str | None) -> None:
    match guard:
        case "fresh-keys":  # A booking after an undo goes under the idempotency key of the one before.
            history._USES_UP_KEY = (EffectStatus.FAILED,)
        case "undo-lists":  # A replayed `undo()` lists what stands by then.
            undo_lists.at_site = lambda tx, run, site, call, names, reach: undo_lists.UndoListRecord(
                run.thread_id,
                site.scope,
                call,
                site.path,
                [it.id for it in undo_lists.standing(tx, run, reach) if not names or it.name in names],
            )
        case "owed-undos":  # A retried step goes on from what it has undone.
            replays.settle = lambda leg, debts: [leg.undos.forget(debt) for debt in debts]
        case "signal-ids":  # A signal that is delivered again counts again.
            receive = signals.receive
            signals.receive = lambda tx, thread, name, value, request_id, by: receive(tx, thread, name, value, None, by)
