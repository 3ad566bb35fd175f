"""A run that outlives its code goes on, is migrated, or is refused with the reason and left as it was."""

import operator
from typing import Annotated, TypedDict

import pytest
from langgraph.channels.delta import DeltaChannel
from langgraph.func import entrypoint
from langgraph.graph import START, StateGraph
from langgraph.types import Send, interrupt

from counterfoil import App, Conflict, InvalidInput, Migration
from tests.support.agents import Log, pipeline, recovered
from tests.support.effects import make_mail
from tests.support.processes import killed

EMPTY = {"log": []}


def note(name):
    return name, lambda _: {"log": [name]}


def ask(_):
    return {"log": [interrupt("?")]}


def plain(name, node):
    return pipeline((name, node))


def in_a_subgraph(name, node):
    return pipeline(("child", plain(name, node)))


def behind_send(name, node):
    return StateGraph(Log).add_node(name, node).add_conditional_edges(START, lambda _: [Send(name, EMPTY)])


def in_a_join(name, node):
    """The other branch has arrived, and the join waits for this one."""
    graph = StateGraph(Log).add_node(name, node)
    for idle in ("before", "other", "joined"):
        graph.add_node(idle, lambda state, idle=idle: {"log": ["joined"] if idle == "joined" else []})
    graph.add_edge("before", name).add_edge([name, "other"], "joined")
    return graph.add_edge(START, "before").add_edge(START, "other")


def renaming(shape):
    return {1: Migration(nodes={"child/old" if shape is in_a_subgraph else "old": "new"})}


def finished(shape, first):
    return {"log": [first, "joined"] if shape is in_a_join else [first]}


def unchanged_by(app, action, match):
    """The `Conflict` that the action raises, having left thread "t" alone."""
    events = app.events("t")
    with pytest.raises(Conflict, match=match) as refusal:
        action()
    assert app.events("t") == events
    return refusal.value


@pytest.mark.parametrize("shape", [plain, in_a_subgraph, behind_send, in_a_join])
class TestThePausedNodeIsRenamed:
    @pytest.fixture
    def send(self, service):
        mail = make_mail(service, approve=True)
        return lambda _: {"log": [mail("ann")["number"]]}

    def test_it_is_refused_until_the_code_is_back(self, make_app, service, shape, send):
        old, new = make_app(shape("old", send)), make_app(shape("new", send))
        [approval] = old.start(EMPTY, thread="t").approvals

        refusal = unchanged_by(new, lambda: new.approve(approval.id), "the node 'old'")

        assert (refusal.code, service.count()) == ("graph_changed", 0)
        assert (old.approve(approval.id).output, service.count()) == (finished(shape, 1), 1)

    def test_a_migration_carries_it_over_and_its_approval_is_asked_again(self, make_app, service, shape, send):
        [approval] = make_app(shape("old", send), version=1).start(EMPTY).approvals
        app = make_app(shape("new", send), version=2, migrations=renaming(shape))

        run = app.approve(approval.id)
        assert (run.status, len(run.approvals), service.count()) == ("waiting", 1, 0)

        assert (app.approve(run.approvals[0].id).output, service.count()) == (finished(shape, 1), 1)

    def test_a_migration_carries_it_over_and_its_question_is_asked_again(self, make_app, shape):
        [question] = make_app(shape("old", ask), version=1).start(EMPTY).questions
        app = make_app(shape("new", ask), version=2, migrations=renaming(shape))

        [again] = app.answer(question.id, "to the old code").questions

        assert app.answer(again.id, "yes").output == finished(shape, "yes")


@pytest.mark.parametrize("shape", [plain, in_a_subgraph])
def test_recover_leaves_a_crashed_run_whose_node_was_renamed_and_never_repeats_its_effect(db, make_app, service, shape):
    def graph(name):
        mail = make_mail(service)
        return shape(name, lambda _: {"log": [mail("ann")["number"]]})

    killed(lambda: App(graph("old"), db, lease=1, version=1).start(EMPTY, thread="t"), "effect.recorded")
    renamed = make_app(graph("new"), version=2)

    assert (renamed.recover(), renamed.runs()[0].status) == ([], "running")
    run = recovered(make_app(graph("new"), version=2, migrations=renaming(shape)))

    assert (run.status, len(run.approvals[0].already_sent), service.count()) == ("waiting", 1, 1)


def test_a_renamed_entrypoint_asks_its_question_again(make_app):
    def old(_):
        return interrupt("?")

    def new(_):
        return interrupt("?")

    [question] = make_app(entrypoint()(old)).start(1, thread="t").questions
    app = make_app(entrypoint()(new))

    [again] = app.answer(question.id, "to the old code").questions
    assert app.answer(again.id, "yes").output == "yes"


def test_a_node_that_a_finished_sibling_chose_is_missed_too(make_app):
    def graph(name):
        graph = StateGraph(Log).add_node(ask).add_node(*note("quick")).add_node(*note(name))
        return graph.add_edge(START, "ask").add_edge(START, "quick").add_edge("quick", name)

    [question] = make_app(graph("old"), version=1).start(EMPTY, thread="t").questions
    app = make_app(graph("new"), version=2)

    unchanged_by(app, lambda: app.answer(question.id, "yes"), "the node 'old'")

    app = make_app(graph("new"), version=2, migrations=renaming(plain))
    assert app.answer(question.id, "yes").output == {"log": ["yes", "quick", "new"]}


def test_a_join_that_gains_a_branch_after_one_arrived_is_refused(make_app):
    [question] = make_app(in_a_join("ask", ask)).start(EMPTY, thread="t").questions
    graph = StateGraph(Log).add_node(ask).add_edge(START, "ask").add_edge(START, "other").add_edge(START, "third")
    for name in ("other", "third", "joined"):
        graph.add_node(*note(name))
    app = make_app(graph.add_edge(["ask", "other", "third"], "joined"))

    unchanged_by(app, lambda: app.answer(question.id, "yes"), "the edge from .* to the node 'joined'")


def test_changes_that_lose_nothing_need_no_migration(make_app):
    class Wider(Log):
        added: str

    [question] = make_app(pipeline(note("gone"), ask, note("dropped"))).start(EMPTY).questions

    run = make_app(pipeline(ask, note("added"), state=Wider)).answer(question.id, "yes")

    assert run.output == {"log": ["gone", "yes", "added"]}


def test_a_changed_graph_refuses_a_retry_too(make_app):
    run = make_app(plain("old", lambda _: 1 / 0)).start(EMPTY, thread="t")
    app = make_app(plain("new", lambda _: EMPTY))

    unchanged_by(app, lambda: app.retry(run.id), "the node 'old'")


class Euros(Log):
    euros: int


class Cents(Log):
    cents: int


def to_cents(state):
    return {"log": state["log"], "cents": state["euros"] * 100}


class TestTheStateChanges:
    @pytest.fixture
    def question(self, make_app):
        return make_app(pipeline(ask, state=Euros), version=1).start({"euros": 2, "log": [0]}, thread="t").questions[0]

    @pytest.fixture
    def upgraded(self, make_app):
        return lambda migration: make_app(pipeline(ask, state=Cents), version=2, migrations={1: migration})

    def test_a_lost_key_is_refused(self, make_app, question):
        app = make_app(pipeline(ask, state=Cents), version=2)

        unchanged_by(app, lambda: app.answer(question.id, "yes"), r"the state key 'euros'.*migrations=\{'1'")

    def test_a_migration_runs_once_and_keeps_the_answer(self, upgraded, question):
        app = upgraded(to_cents)

        assert app.answer(question.id, "yes").output == {"log": [0, "yes"], "cents": 200}
        assert app.start(EMPTY, thread="t").output == {"log": [0, "yes"], "cents": 200}
        assert [event.kind for event in app.events("t")].count("run.migrated") == 1

    def test_an_idle_thread_is_migrated_by_its_next_run(self, make_app, upgraded, question):
        make_app(pipeline(ask, state=Euros), version=1).answer(question.id, "yes")

        assert upgraded(to_cents).start({"log": [1]}, thread="t").output == {"log": [0, "yes", 1], "cents": 200}

    @pytest.mark.parametrize(
        ("migration", "why"),
        [
            (lambda state: state["missing"], "KeyError"),
            (lambda state: state, "euros"),
            (lambda state: None, "dict"),
            (lambda state: {"cents": object()}, "cannot be stored"),
        ],
    )
    def test_a_faulty_migration_changes_nothing(self, upgraded, question, migration, why):
        app = upgraded(migration)

        assert unchanged_by(app, lambda: app.answer(question.id, "yes"), why).code == "migration_failed"
        assert upgraded(to_cents).answer(question.id, "yes").output["cents"] == 200

    def test_a_fork_from_an_older_version_is_migrated(self, make_app, upgraded, question):
        make_app(pipeline(ask, state=Euros), version=1).answer(question.id, "yes")
        app = upgraded(to_cents)

        run = app.fork("t", app.history("t")[1])

        assert app.answer(run.questions[0].id, "no").output == {"log": [0, "no"], "cents": 200}

    def test_a_fork_that_cannot_be_migrated_is_refused(self, upgraded, question):
        app = upgraded(to_cents)
        app.answer(question.id, "yes")
        old = app.history("t")[-1]

        unchanged_by(app, lambda: app.fork("t", old, update={"cents": 1}), "without an update")
        unchanged_by(app, lambda: app.fork("t", old), "migration failed")


def extend(log, batches):
    return [*(log or []), *(line for batch in batches for line in batch)]


@pytest.mark.parametrize("reducer", [operator.add, DeltaChannel(extend)], ids=["list", "delta channel"])
def test_a_migration_does_not_apply_a_finished_siblings_writes_twice(make_app, reducer):
    class State(TypedDict):
        log: Annotated[list, reducer]

    graph = StateGraph(State).add_node(ask).add_node(*note("quick")).add_edge(START, "ask").add_edge(START, "quick")
    [question] = make_app(graph, version=1).start({"log": ["a"]}).questions
    app = make_app(graph, version=2, migrations={1: lambda state: {"log": [line.upper() for line in state["log"]]}})

    run = app.answer(question.id, "yes")

    assert run.output == app.run(run.id).output == {"log": ["A", "yes", "quick"]}


def test_a_malformed_migration_is_refused_at_once():
    for bad in ({"nodes": ["old"]}, {"nodes": {"old": None}}, {"state": "euros"}):
        with pytest.raises(InvalidInput, match="Migration"):
            Migration(**bad)
