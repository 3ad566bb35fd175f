"""A seeded state machine plays workers, people, the sweeper, the clock and a service against the real ledger.

Workers are replaced but go on calling, requests are delayed or lost, and replies arrive late or never. What
is checked is what the service received.
"""

import itertools
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from counterfoil import Conflict, Principal
from counterfoil.core.action import Action, Site
from counterfoil.core.approval import Answer
from counterfoil.core.effect import Ending
from counterfoil.core.errors import LeaseLost, Problem
from counterfoil.core.run import RunStatus
from counterfoil.store import schema
from counterfoil.store.admin import check
from counterfoil.store.db import engines
from counterfoil.store.db.database import Database
from counterfoil.store.effects import admission, approvals, ledger
from counterfoil.store.effects.admission import NextAction
from counterfoil.store.runs import queries, runs, stops
from counterfoil.store.runs.runs import Owner, Request
from counterfoil.store.streams import events

LEASE, EXPIRES, THRESHOLD = 10, 100, 100
# One rule draws from these, by weight. With a rule for each, Hypothesis switches rules off at random, and
# hardly an example would get from a proposal through an approval to a second attempt.
MOVES = {
    "call": 6,
    "call_again": 6,
    "request_arrives": 3,
    "attempt_ends": 3,
    "decide": 3,
    "look_up": 2,
    "stop": 2,
    "time_passes": 1,
    "cancel_or_retry": 1,
}
tenants = itertools.count()
reached = Counter()


@dataclass(eq=False)
class Leg:
    run: object
    epoch: int
    owner: Owner
    paused_calls: set = field(default_factory=set)


@dataclass
class Attempt:
    effect: object
    action: object
    outcome: str | None = None
    is_fenced: bool = False


class LedgerMachine(RuleBasedStateMachine):
    def __init__(self, db):
        super().__init__()
        self.db, self.now = db, 1e9
        self.by = Principal("alice", f"tenant-{next(tenants)}", {"operator"})
        self.run_ids, self.legs, self.attempts = [], [], []
        self.calls = []  # Each as (run id, action, scope).
        self.approved = {}  # By effect id, the arguments that a person said yes to.

    @initialize(chance=st.randoms(use_true_random=True))
    def begin(self, chance):
        self.chance = chance
        self.keep_both_threads_busy()

    @rule()
    def move(self):
        [name] = self.chance.choices(list(MOVES), list(MOVES.values()))
        getattr(self, name)()

    def usually(self):
        return self.chance.random() < 0.8

    def recent(self, items):
        return self.chance.choice(items[-3:] if self.usually() else items)

    def write(self, work):
        def at_our_time(tx):
            tx._now = self.now
            return work(tx)

        return self.db.write(at_our_time)

    def fenced(self, leg, work):
        return self.write(lambda tx: (runs.fence(tx, leg.run.thread_id, leg.epoch, LEASE), work(tx))[1])

    def listing(self, kind, status=None):
        return self.db.read(
            lambda tx: queries.listing(tx, queries.KINDS[kind], self.by, status=status, thread=None, limit=1000)
        )

    def keep_both_threads_busy(self):
        def accept_and_claim(tx, name):
            thread, owner = runs.open_thread(tx, self.by, name), Owner(runs.new_id(), LEASE)
            run = runs.live_run(tx, thread)
            if run is None:
                run = runs.accept(tx, thread, Request(self.by, name, "graph", None, "", b"", b""))
                self.run_ids.append(run.id)
            if runs.is_claimable(run, thread, owner, tx.now):
                self.legs.append(Leg(runs.claim(tx, run, owner), thread.epoch, owner))

        for name in "ab":
            self.write(lambda tx, name=name: accept_and_claim(tx, name))

    def call(self):
        self.keep_both_threads_busy()
        leg, choice = self.recent(self.legs), self.chance.choice
        cents = choice([50, 500])
        why = "It is large." if cents > THRESHOLD else None
        key = choice(["A", "B", "C", None, None])
        action = Action("pay", key, {"cents": cents}, str(cents), approval_reason=why, expires=EXPIRES)
        self.calls.append((leg.run.id, action, leg.run.id + choice("xyz")))
        self.make_call(leg, *self.calls[-1][1:])

    def call_again(self):
        if self.calls:
            self.keep_both_threads_busy()
            run_id, action, scope = self.recent(self.calls)
            legs = [leg for leg in self.legs if leg.run.id == run_id]
            self.make_call(legs[-1] if self.usually() else self.chance.choice(legs), action, scope)

    def make_call(self, leg, action, scope):
        action = replace(action, allowed=self.usually() or self.usually())
        is_current = self.db.read(lambda tx: runs.with_thread(tx, leg.run.id)[1].epoch == leg.epoch)
        try:
            admitted = self.fenced(leg, lambda tx: admission.admit(tx, leg.run, action, Site(scope), leg.owner))
            started = admitted.effect if admitted.next_action is NextAction.SEND else None
            if admitted.next_action is NextAction.AWAIT_OUTCOME and admitted.effect.run_id == leg.run.id:
                seen = self.write(lambda tx: ledger.mark_unknown_if_deserted(tx, admitted.effect, leg.owner))
                started = self.fenced(
                    leg,
                    lambda tx: ledger.resend_if_safe(
                        tx, seen, leg.owner, denial=None if action.allowed else ledger.DENIAL
                    ),
                )
                reached["resend"] += started is not None
        except LeaseLost:
            reached["fenced"] += 1
            return
        reached[admitted.next_action] += 1
        if started is not None:
            assert is_current, "a replaced worker started an effect"
            assert action.allowed
            if action.key is None and any(self.may_have_landed(it) for it in self.attempts if it.effect.scope == scope):
                assert started.attempts > 1 or started.id in self.approved, "a doubtful call was sent unasked"
            self.send(started, action.key or (scope, action.arguments_digest))
        elif admitted.next_action in (NextAction.AWAIT_APPROVAL, NextAction.AWAIT_OUTCOME):
            leg.paused_calls.add(admitted.effect.id)

    def may_have_landed(self, attempt):
        return attempt.outcome != "declined" and not (attempt.is_fenced and not attempt.outcome)

    def send(self, effect, action):
        assert not any(self.may_have_landed(it) for it in self.attempts if it.action == action), "sent twice"
        if effect.arguments["cents"] > THRESHOLD:
            assert self.approved.get(effect.id) == effect.arguments, "sent without its approval"
            reached["approved send"] += 1
        self.attempts.append(Attempt(effect, action))

    def request_arrives(self):
        if waiting := [attempt for attempt in self.attempts if not attempt.outcome and not attempt.is_fenced]:
            self.recent(waiting).outcome = "applied" if self.usually() else "declined"

    def attempt_ends(self):
        if not self.attempts:
            return
        attempt = self.recent(self.attempts)
        heard = attempt.outcome if self.usually() else None
        if heard == "applied":
            self.write(lambda tx: ledger.commit(tx, attempt.effect, ledger.Receipt("receipt")))
        elif heard == "declined":
            self.write(lambda tx: ledger.fail(tx, attempt.effect, Ending.DECLINED, "No"))
        else:
            self.write(lambda tx: ledger.mark_unknown(tx, attempt.effect, "No reply"))

    def look_up(self):
        for seen in [*self.listing("effect", "started"), *self.listing("effect", "unknown")]:
            effect = self.write(
                lambda tx, seen=seen: ledger.mark_unknown_if_deserted(tx, seen, Owner("sweeper", LEASE))
            )
            ours = [a for a in self.attempts if a.effect.idempotency_key == effect.idempotency_key]
            if effect.status != "unknown":
                continue
            if any(attempt.outcome == "applied" for attempt in ours):
                self.write(lambda tx, effect=effect: ledger.commit(tx, effect, ledger.Receipt("receipt")))
                continue
            for attempt in ours:  # A final answer: what is still on its way will be refused.
                attempt.is_fenced = True
            self.write(lambda tx, effect=effect: ledger.mark_not_applied(tx, effect))

    def decide(self):
        if found := self.listing("approval", "pending" if self.usually() else None)[::-1]:
            seen, yes = self.recent(found), self.usually()
            with suppress(Conflict):
                answer = Answer.NEW if yes else Answer.REJECT
                decided = self.write(lambda tx: approvals.decide_if_pending(tx, seen, self.by, answer))
                assert seen.status in ("pending", "expired"), "decided twice"
                if decided.status == "approved":
                    self.approved[seen.effect_id] = seen.arguments

    def stop(self):
        leg, fails = self.recent(self.legs), not self.usually()

        def record(tx):
            if fails:
                stops.end(tx, leg.run, RunStatus.FAILED, error=Problem("error", "It broke."))
            elif leg.paused_calls:
                stops.park(tx, leg.run, stops.Pause(leg.paused_calls), leg.owner)
            else:
                stops.hand_back(tx, leg.run)

        with suppress(LeaseLost):
            self.fenced(leg, record)

    def cancel_or_retry(self):
        run_id = self.recent(self.run_ids)
        for action in (runs.retry_if_failed, stops.cancel_if_live):
            with suppress(Conflict):
                self.write(lambda tx, action=action: action(tx, runs.get(tx, run_id), self.by))
                return

    def time_passes(self):
        self.now += (LEASE if self.usually() else EXPIRES) + 1
        for approval in self.listing("approval", "pending"):
            self.write(lambda tx, seen=approval: approvals.expire_if_due(tx, seen))

    @invariant()
    def the_ledger_tells_the_truth(self):
        applied = {attempt.effect.id for attempt in self.attempts if attempt.outcome == "applied"}
        for effect in self.listing("effect"):
            if effect.status not in ("started", "unknown"):
                assert (effect.id in applied) == (effect.status == "committed")

    @invariant()
    def no_run_is_lost(self):
        """A waiting run waits for something that a person or a lookup can still settle."""
        found = self.listing("run")
        assert {run.id for run in found} == set(self.run_ids)
        for run in (run for run in found if run.status == "waiting"):
            effects = self.db.read(lambda tx, id=run.id: queries.effects_of(tx, id))
            pending = self.db.read(lambda tx, id=run.id: queries.pending_approvals(tx, id))
            assert pending or any(effect.status in ("started", "unknown") for effect in effects)

    @invariant()
    def the_waits_agree_with_the_ledger(self):
        assert self.db.read(lambda tx: list(check._ledger(tx))) == []

    def teardown(self):
        for thread_id in {run.thread_id for run in self.listing("run")}:
            numbers = [event.seq for event in self.db.read(lambda tx, id=thread_id: events.after(tx, id, 0))]
            assert numbers == list(range(1, len(numbers) + 1))
        # Each step checks the whole ledger, so what earlier examples left would make the test quadratic.
        tables = [table for table in reversed(schema.metadata.sorted_tables) if table is not schema.vault]
        self.db.write(lambda tx: [tx.execute(table.delete()) for table in tables])


@pytest.mark.slow
def test_no_sequence_sends_twice_or_unapproved_or_loses_a_run(db, request):
    database = Database(engines.parse(db), LEASE)
    request.addfinalizer(database.close)
    reached.clear()
    limits = settings(
        max_examples=400 if request.config.getoption("--full") else 10,
        stateful_step_count=80,
        phases=[Phase.generate],  # Shrinking replays thousands of transactions; the seed reproduces a failure.
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )

    run_state_machine_as_test(seed(2026)(lambda: LedgerMachine(database)), settings=limits)

    print(dict(reached))
    wanted = ["resend", "fenced", "approved send", NextAction.SEND, NextAction.AWAIT_OUTCOME, NextAction.DELIVER]
    assert [what for what in wanted if not reached[what]] == [], "the machine no longer gets this far"
