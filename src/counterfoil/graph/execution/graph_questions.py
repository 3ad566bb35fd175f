"""Finds the graph's own questions, and checks their answers. `checkpoint/leg_saver.py` delivers the answers."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.constants import START
from langgraph.types import StateSnapshot

from counterfoil.core.action import Site
from counterfoil.core.errors import InvalidInput
from counterfoil.core.limits import VALUE_BYTES
from counterfoil.core.values import as_json, digest
from counterfoil.gate.call.service_question import Asking
from counterfoil.graph.checkpoint.codec import CODEC
from counterfoil.graph.langgraph_internals import using
from counterfoil.graph.loading.loaded_graph import Graph, LoadedGraph, address, node_names
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import ledger_queries
from counterfoil.store.effects.questions import Asked
from counterfoil.store.schema import QuestionRecord, filled


def of_service(question: Asking, site: Site) -> Asked:
    """Describe a service's question. It gets no checkpoint, so its answer never reaches the task's `interrupt()`."""
    ns, _, task = site.path.rpartition("|")
    value = CODEC.pack(question.value, "The question", VALUE_BYTES)
    return Asked(question.id, site.node, ns, "", value, task.rpartition(":")[2], 0, question.response_schema)


def answers_for_services(answered: Iterable[QuestionRecord]) -> dict[str, Any]:
    return {it.interrupt_id: CODEC.unpack(filled(it.answer)) for it in answered if not it.checkpoint_id}


def was_acted_on(tx: Tx, question: QuestionRecord) -> bool:
    """Return whether its task has sent an effect since it asked, after which the answer cannot be taken back."""
    effects = ledger_queries.calls_of(tx, question.thread_id, {filled(question.task_id)})
    return any(effect.attempts and effect.created_at >= question.created_at for effect in effects)


def breakpoint_at(ns: str, checkpoint_id: str, value: dict[str, list[str]]) -> Asked:
    node = "/".join([*node_names(ns), *next(iter(value.values()), [])[:1]])
    return Asked(digest(ns, checkpoint_id)[:32], node, ns, checkpoint_id, CODEC.dump(value, "The question"))


def breakpoints(
    loaded: LoadedGraph, bound: Graph, thread: str, namespaces: Iterable[str], met: Mapping[str, Graph] | None = None
) -> list[Asked]:
    """Return a question for each `interrupt_before` or `interrupt_after` at which the thread stands.

    They are read from checkpoints, not from how the leg ended: any resume passes a breakpoint, so a crash just
    after reaching one must not look like an answer. `met` has the subgraphs that this leg has run with
    breakpoints, which the graph need not declare.
    """
    found = []
    for ns in namespaces:
        child = (met or {}).get(ns)
        graph = child or loaded.graph_at(ns)
        if graph is None or not (graph.interrupt_before_nodes or graph.interrupt_after_nodes):
            continue
        state = _state(bound, child, address(thread, ns))
        if (state.metadata or {}).get("source") != "loop":
            continue
        earlier = state.parent_config if graph.interrupt_after_nodes else None
        ran = _state(bound, child, earlier).tasks if earlier else ()
        stops = {
            "before": _listed(graph.interrupt_before_nodes, (task.name for task in state.tasks)),
            "after": _listed(graph.interrupt_after_nodes, (task.name for task in ran)),
        }
        if value := {when: nodes for when, nodes in stops.items() if nodes}:
            found.append(breakpoint_at(ns, state.config["configurable"]["checkpoint_id"], value))
    return found


def _state(bound: Graph, child: Graph | None, where: RunnableConfig) -> StateSnapshot:
    return bound.get_state(where) if child is None else child.get_state(using(bound.checkpointer, where))


def _listed(setting: str | Sequence[str], nodes: Iterable[str]) -> list[str]:
    return sorted({node for node in nodes if (node != START if setting == "*" else node in setting)})


def check_answer(question: QuestionRecord, answer: Any) -> None:
    """Refuse what is plainly not an answer to this question, before it is stored."""
    if question.response_schema is not None:
        _check_schema(question, as_json(answer, "The answer", VALUE_BYTES))
    if is_about_actions(question):
        _check_decisions(question, CODEC.unpack(question.value)["review_configs"], answer)


def is_about_actions(question: QuestionRecord) -> bool:
    """Return whether the question comes from LangChain's approval middleware."""
    request = CODEC.unpack(question.value)
    return isinstance(request, dict) and {"action_requests", "review_configs"} <= request.keys()


def _check_schema(question: QuestionRecord, answer: Any) -> None:
    from jsonschema import Draft202012Validator, SchemaError  # Slow to import, and seldom needed.
    from jsonschema.exceptions import best_match
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    schema = filled(question.response_schema)
    try:
        Draft202012Validator.check_schema(schema)
        validator = Draft202012Validator(schema, registry=Registry())  # The default fetches URLs.
        error = best_match(validator.iter_errors(answer))
    except (SchemaError, Unresolvable):  # LangGraph only passes a dict on, so it need not be a usable schema.
        return
    if error is not None:
        raise malformed(question, f"{error.message[:500]} (at {error.json_path})")


def _check_decisions(question: QuestionRecord, configs: Sequence[Mapping[str, Any]], answer: Any) -> None:
    """Check an answer to LangChain's approval middleware, which gives no schema for a batch of calls."""
    decisions = answer.get("decisions") if isinstance(answer, Mapping) else None
    if not isinstance(decisions, list) or len(decisions) != len(configs):
        example = '{"decisions": [{"type": "approve"}]}'
        raise malformed(question, f"it needs {len(configs)} decision(s), one for each action, as in {example}")
    for config, decision in zip(configs, decisions, strict=True):
        if not isinstance(decision, Mapping) or decision.get("type") not in config["allowed_decisions"]:
            allowed = ", ".join(config["allowed_decisions"])
            raise malformed(question, f"the decision on {config['action_name']!r} needs a type among {allowed}")
        edit = decision.get("edited_action")
        well_formed = isinstance(edit, Mapping) and "name" in edit and isinstance(edit.get("args"), Mapping)
        if decision["type"] == "edit" and not well_formed:
            raise malformed(question, "an edit needs `edited_action`, with `name` and `args`")
        if decision["type"] == "respond" and "message" not in decision:
            raise malformed(question, "a response needs `message`")


def malformed(question: QuestionRecord, why: str) -> InvalidInput:
    return InvalidInput(
        f"That does not answer question {question.id}: {why}. The question is still pending.", code="bad_answer"
    )
