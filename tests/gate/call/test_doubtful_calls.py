"""What a person can say of a call that may repeat a send, and what follows from each answer."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest
from langgraph.func import entrypoint
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

from counterfoil import Applied, Conflict, Declined, Forbidden, InvalidInput, NeverApplied, effect
from tests.gate.call.replaying import PEOPLE, draft, go_on, lost_at_first, mailed, mailer, stop_after, with_attempts
from tests.support.agents import FINANCE, HELLO, OPERATOR, agent, call, pipeline, statuses
from tests.support.effects import make_refund


class TestAnsweringADoubtfulCall:
    @pytest.fixture
    def waiting(self, make_app, service):
        """Three people were mailed. The node is back with new drafts, for those three and for two more."""

        def begin(people=PEOPLE, **options):
            mail = mailer(service, **options)

            def mail_to(names):
                told = {}
                for to in names:
                    try:
                        told[to] = mail(to, draft())
                    except Declined as refusal:
                        told[to] = refusal.code
                return told

            app = make_app(with_attempts(stop_after(lambda: mail_to(PEOPLE[:3])), lambda: mail_to(people)))
            return app, go_on(app, app.start(1))

        return begin

    @pytest.mark.parametrize("people", [PEOPLE, PEOPLE[::-1]])
    @pytest.mark.parametrize(("rest_of_node", "most"), [(False, 7), (True, 2)])
    def test_true_answers_mail_everyone_once(self, waiting, service, people, rest_of_node, most):
        app, run = waiting(people)
        for _ in range(most):
            for approval in run.approvals:
                likeliest = approval.already_sent[0]
                if likeliest["arguments"]["to"] == approval.arguments["to"]:
                    run = app.same(approval.id, likeliest["id"], by=OPERATOR, rest_of_node=rest_of_node)
                else:
                    run = app.approve(approval.id, by=OPERATOR, rest_of_node=rest_of_node)

        assert (run.output, mailed(service)) == ({to: f"{to} was mailed" for to in people}, PEOPLE)

    def test_new_for_the_rest_does_not_cover_a_call_that_looks_like_one_that_was_sent(self, waiting, service):
        app, run = waiting(PEOPLE[::-1])

        [approval] = app.approve(run.approvals[0].id, by=OPERATOR, rest_of_node=True).approvals

        assert (approval.arguments["to"], approval.doubtful, mailed(service)) == (PEOPLE[2], True, PEOPLE)

    def test_one_rejection_can_cover_the_rest(self, waiting, service):
        app, run = waiting(PEOPLE[3:])

        run = app.reject(run.approvals[0].id, by=OPERATOR, rest_of_node=True)

        assert (run.output, mailed(service)) == (dict.fromkeys(PEOPLE[3:], "rejected"), PEOPLE[:3])
        assert [it.rest_of_node for it in app.approvals()] == [True]

    def test_a_holder_of_the_effects_role_may_answer(self, waiting, service):
        app, run = waiting(PEOPLE[3:4], approve=lambda: False, role="finance")
        with pytest.raises(Forbidden):
            app.approve(run.approvals[0].id)

        assert app.approve(run.approvals[0].id, by=FINANCE).status == "succeeded"

    @pytest.mark.parametrize("effect_id", [None, "0" * 32, 7])
    def test_the_same_as_which(self, waiting, effect_id):
        app, run = waiting()

        with pytest.raises(InvalidInput, match=run.approvals[0].already_sent[0]["id"]):
            app.same(run.approvals[0].id, effect_id, by=OPERATOR)

        assert app.run(run.id) == run

    def test_an_ordinary_approval_is_not_the_same_as_anything(self, make_app, service):
        app = make_app(agent([make_refund(service, approve=True)], call("refund", order="A1", cents=5)))
        run = app.start(HELLO)

        for answer in (app.same, lambda id, by: app.approve(id, by=by, rest_of_node=True)):
            with pytest.raises(InvalidInput, match="not for a doubtful call"):
                answer(run.approvals[0].id, by=OPERATOR)

        assert (app.run(run.id).approvals, service.count()) == (run.approvals, 0)

    def test_nothing_is_the_same_as_an_effect_that_did_not_happen(self, make_app, service):
        @effect(key="{to}")
        def mail(to: str) -> None:
            raise TimeoutError

        app = make_app(entrypoint()(lambda to: mail(to)))
        lost, [approval] = app.start("a").effects[0], app.start("A").approvals
        app.resolve(lost.id, Declined("It bounced."), by=OPERATOR)

        with pytest.raises(Conflict, match="not to have happened"):
            app.same(approval.id, by=OPERATOR)

    def test_nobody_is_asked_about_a_send_that_was_never_applied(self, make_app):
        texts = []
        mail = lost_at_first(texts)
        app = make_app(with_attempts(lambda: mail("a", draft())))

        run = app.resolve(app.start(1).effects[0].id, NeverApplied(), by=OPERATOR)

        assert (run.output, len(set(texts)), statuses(run)) == ("sent", 2, ["failed", "committed"])

    def test_an_unknown_send_is_settled_before_a_call_like_it_is_asked_about(self, make_app):
        texts = []
        mail = lost_at_first(texts)

        graph = StateGraph(dict).add_node("mail", lambda _: {"out": mail("a", draft())})
        graph.add_node("ask", lambda _: interrupt("Go on?") and None).add_edge(START, "mail").add_edge(START, "ask")
        app = make_app(graph.compile())
        run = go_on(app, app.start({}))

        assert (run.approvals, statuses(run)) == ([], ["unknown"])
        run = app.resolve(run.effects[0].id, Applied("found"), by=OPERATOR)

        assert (app.same(run.approvals[0].id, by=OPERATOR).output, len(texts)) == ({"out": "found"}, 1)

    def test_new_holds_against_the_very_send_that_was_shown_beside_it(self, make_app, service):
        mail = mailer(service)
        app = make_app(with_attempts(stop_after(lambda: mail("a", draft())), lambda: mail("a", draft())))

        run = app.approve(go_on(app, app.start(1)).approvals[0].id, by=OPERATOR)

        assert (run.status, mailed(service)) == ("succeeded", ["a", "a"])

    def test_a_call_that_is_being_asked_about_keeps_its_approval_through_a_replay(self, make_app, service, hooks):
        mail, both_asked = mailer(service), threading.Barrier(2)

        @entrypoint()
        def graph(_):
            with ThreadPoolExecutor() as pool:
                sends = [pool.submit(copy_context().run, mail, to, draft()) for to in "ab"]
            return [send.result() for send in sends], interrupt("Go on?")

        app = make_app(graph)
        hooks.append(lambda point: point == "effect.proposed" and both_asked.wait(30))  # Or one could pause the other.
        first, second = go_on(app, app.start(1)).approvals
        hooks.pop()

        assert [it.id for it in app.same(first.id, first.already_sent[0]["id"], by=OPERATOR).approvals] == [second.id]

    def test_a_fork_can_be_given_the_stored_result(self, make_app, service):
        mail = mailer(service)
        app = make_app(pipeline(("send", lambda _: {"log": [mail("a")]})))
        thread = app.start({"log": []}).thread
        [approval] = app.fork(thread, app.history(thread)[1]).approvals

        assert (app.same(approval.id, by=OPERATOR).output, service.count()) == ({"log": ["a was mailed"]}, 1)
