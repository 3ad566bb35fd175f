"""`counterfoil trace`."""

from datetime import timedelta

from counterfoil.cli.options import Anywhere, Json, RunId
from counterfoil.cli.output import documents, terminal

_BAR = 24
_SHOWN = {
    "gen_ai.usage.input_tokens": "{} tokens in",
    "gen_ai.usage.output_tokens": "{} out",
    "counterfoil.cost": "${:.6f}",
    "counterfoil.effect.status": "{}",
    "counterfoil.outcome": "{}",
    "counterfoil.changed": "changed {}",
    "user.id": "by {}",
    "counterfoil.via": "through {}",
    "counterfoil.evidence": "from a {}",
    "counterfoil.until": "due {:.19}Z",
    "counterfoil.effect.edited": "as edited",
    "counterfoil.effect.undoes": "undoes {:.8}",
    "counterfoil.effect.undone_by": "by effect {:.8}",
    "counterfoil.undoes": "of run {:.8}",
    "process.pid": "process {}",
}


def trace(id: RunId, scope: Anywhere, as_json: Json = False) -> None:
    """Show a run's trace: what each step did, and how long it took."""
    backend = scope.backend()
    found = backend.trace(backend.find("run", id))
    if as_json:
        documents.emit(documents.document(found))
        return
    first, last = min(it.start for it in found.spans), max(it.end or it.start for it in found.spans)
    depths: dict[str | None, int] = {}
    rows: list[list[terminal.Part]] = []
    for span in found.spans:
        depths[span.span_id] = depth = depths.get(span.parent_id, -1) + 1
        left, right = (
            int((_BAR - 1) * (at - first) / (last - first)) if last > first else 0
            for at in (span.start, span.end or last)
        )
        took = "open" if span.end is None else _length((span.end - span.start).total_seconds())
        facts = [form.format(span.attributes[name]) for name, form in _SHOWN.items() if name in span.attributes]
        detail = (", ".join([span.error, *facts]), "red") if span.error else ", ".join(facts)
        rows.append(["  " * depth + span.name, took, ("." * left + "#" * (right - left + 1), "dim"), detail])
    terminal.line("Trace ", (found.trace_id, "bold"))
    terminal.table(("SPAN", "TIME", "", "DETAIL"), rows)


def _length(seconds: float) -> str:
    return f"{seconds * 1000:,.0f} ms" if seconds < 60 else str(timedelta(seconds=round(seconds)))
