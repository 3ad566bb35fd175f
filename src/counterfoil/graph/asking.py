"""The graph's own questions: finding them, and checking their answers. `leg_saver` delivers those."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from counterfoil.core.action import Site
from counterfoil.core.errors import InvalidInput
from counterfoil.core.limits import VALUE_BYTES
from counterfoil.core.values import as_json, digest
from counterfoil.gate.asking import Asking
from counterfoil.graph.codec import CODEC
from counterfoil.graph.hosted import Graph, Hosted, address, node_names
from counterfoil.graph.leg_saver import Raised
from counterfoil.store import ledger
from counterfoil.store.questions import Asked
from counterfoil.store.transaction import Row, Tx


def asked(raised: Raised, node: str) -> Asked:
    interrupt, schema = raised.interrupt, raised.interrupt.response_schema
    return Asked(
        interrupt_id=interrupt.id,
        node=node,
        ns=raised.ns,
        checkpoint_id=raised.checkpoint_id,
        task_id=raised.task_id,
        position=raised.position,
        value=CODEC.dump(interrupt.value, "The question"),
        response_schema=schema if isinstance(schema, dict) else None,
    )


def of_service(question: Asking, site: Site) -> Asked:
    """It has no checkpoint, so its answer is never handed to the task's own `interrupt()`."""
    ns, _, task = site.path.rpartition("|")
    value = CODEC.pack(question.value, "The question", VALUE_BYTES)
    return Asked(question.id, site.node, ns, "", value, task.rpartition(":")[2], 0, question.response_schema)


def answers_for_services(answered: Iterable[Row]) -> dict[str, Any]:
    return {it.interrupt_id: CODEC.unpack(it.answer) for it in answered if not it.checkpoint_id}


def was_acted_on(tx: Tx, question: Row) -> bool:
    """Whether its task has sent an effect since it asked, after which the answer cannot be taken back."""
    effects = ledger.calls_of(tx, question.thread_id, {question.task_id})
    return any(effect.attempts and effect.created_at >= question.created_at for effect in effects)


def breakpoint_at(ns: str, checkpoint_id: str, value: dict[str, list[str]]) -> Asked:
    node = "/".join([*node_names(ns), *next(iter(value.values()), [])[:1]])
    return Asked(digest(ns, checkpoint_id)[:32], node, ns, checkpoint_id, CODEC.dump(value, "The question"))


def breakpoints(hosted: Hosted, bound: Graph, thread: str, namespaces: Iterable[str]) -> list[Asked]:
    """Where the thread stands at `interrupt_before` or `interrupt_after`.

    Read from the checkpoints, not from how the leg ended: any resume passes a breakpoint, so a crash just
    after reaching one must not look like an answer.
    """
    found = []
    for ns in namespaces:
        graph = hosted.graph_at(ns)
        if graph is None or not (graph.interrupt_before_nodes or graph.interrupt_after_nodes):
            continue
        state = bound.get_state(address(thread, ns))
        if (state.metadata or {}).get("source") != "loop":
            continue
        ran = bound.get_state(state.parent_config).tasks if graph.interrupt_after_nodes and state.parent_config else ()
        stops = {
            "before": _listed(graph.interrupt_before_nodes, (task.name for task in state.tasks)),
            "after": _listed(graph.interrupt_after_nodes, (task.name for task in ran)),
        }
        if value := {when: nodes for when, nodes in stops.items() if nodes}:
            found.append(breakpoint_at(ns, state.config["configurable"]["checkpoint_id"], value))
    return found


def _listed(setting: str | Sequence[str], nodes: Iterable[str]) -> list[str]:
    return sorted({node for node in nodes if (node != "__start__" if setting == "*" else node in setting)})


def check_answer(question: Row, answer: Any) -> None:
    """Refuse what is plainly not an answer to this question, before it is stored."""
    if question.response_schema is not None:
        _check_schema(question, as_json(answer, "The answer", VALUE_BYTES))
    if is_about_actions(question):
        _check_decisions(question, CODEC.unpack(question.value)["review_configs"], answer)


def is_about_actions(question: Row) -> bool:
    """Whether it comes from LangChain's approval middleware."""
    request = CODEC.unpack(question.value)
    return isinstance(request, dict) and {"action_requests", "review_configs"} <= request.keys()


def _check_schema(question: Row, answer: Any) -> None:
    from jsonschema import Draft202012Validator, SchemaError  # Slow to import, and seldom needed.
    from jsonschema.exceptions import best_match
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    try:
        Draft202012Validator.check_schema(question.response_schema)
        validator = Draft202012Validator(question.response_schema, registry=Registry())  # The default fetches URLs.
        error = best_match(validator.iter_errors(answer))
    except (SchemaError, Unresolvable):  # LangGraph only passes a dict on, so it need not be a usable schema.
        return
    if error is not None:
        raise malformed(question, f"{error.message[:500]} (at {error.json_path})")


def _check_decisions(question: Row, configs: Sequence[Mapping[str, Any]], answer: Any) -> None:
    """LangChain's approval middleware gives no schema for a batch of calls."""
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


def malformed(question: Row, why: str) -> InvalidInput:
    return InvalidInput(
        f"That does not answer question {question.id}: {why}. The question is still pending.", code="bad_answer"
    )
