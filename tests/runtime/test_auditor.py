"""The role `auditor` in the library, and as a role that approvals are given to."""

import inspect

import pytest

from counterfoil import App, AsyncApp, Forbidden, InvalidInput, NeverApplied, Policy, Principal, effect
from counterfoil.core.run import Pinned
from counterfoil.policy import source
from tests.support.agents import ALICE
from tests.support.refunds import POLICY, refunds

AUDITOR = Principal("alice", roles={"auditor", "finance"})  # The owner's name and another role give her nothing.


def test_she_lists_the_whole_ledger_and_is_refused_every_other_call(sqlite_db, service):
    with App(refunds(service), sqlite_db, policy=Policy(POLICY)) as app:
        run = app.start("F1", by=ALICE)
        app.start("L1", by=Principal("carol"))
        app.start("L2", by=Principal("alice", "elsewhere"))
        given = {"thread": run.thread, "input": "F2", "outcome": NeverApplied(), "id": run.approvals[0].id}
        answered = {}

        for name, method in inspect.getmembers(AsyncApp, inspect.isfunction):
            parameters = inspect.signature(method).parameters
            if name.startswith("_") or "by" not in parameters:
                continue
            needed = [it.name for it in parameters.values() if it.default is it.empty][1:]
            options = {"thread": run.thread} if name == "erase" else {}
            try:
                answered[name] = list(
                    getattr(app, name)(*(given.get(it, run.id) for it in needed), by=AUDITOR, **options)
                )
            except Forbidden as error:
                if "'auditor' can only read" not in error.message:
                    raise

        orders = {name: [it.arguments["order"] for it in items] for name, items in answered.items()}
        assert orders == {"approvals": ["L1", "F1"], "effects": ["L1", "F1"]}
        assert (app.runs(by=ALICE), service.count()) == ([run], 0)
        both = Principal("olga", roles={"auditor", "operator", "finance"})
        assert app.approve(run.approvals[0].id, by=both).status == "succeeded"


@pytest.mark.parametrize(
    ("policy", "where"),
    [
        ("{approvals: {role: auditor}}", "approvals"),
        ("{budget: {role: auditor}}", "budget"),
        ("{effects: {refund: [{approve: true}, {role: auditor}]}}", "effects.refund"),
    ],
)
def test_a_policy_that_gives_her_approvals_is_refused_at_the_start(tmp_path, sqlite_db, service, policy, where):
    (file := tmp_path / "policy.yaml").write_text(f"policies: {{main: {policy}}}")

    with pytest.raises(InvalidInput, match=rf"policy\.yaml .* `{where}\.role` is 'auditor'.* Name another role"):
        App(refunds(service), sqlite_db, policy=file)


def test_so_is_an_effect_but_the_policy_of_a_stored_run_still_opens(sqlite_db, service):
    with pytest.raises(InvalidInput, match="The `role` of pay is 'auditor'"):

        @effect(key=None, approve=True, role="auditor")
        def pay() -> None: ...

    stored = source.restored(Pinned("", None, '{"approvals":{"role":"auditor"}}'))
    assert stored.approvals.role == "auditor"
    with pytest.raises(InvalidInput, match="is 'auditor'"):
        App(refunds(service), sqlite_db, policy=stored)
