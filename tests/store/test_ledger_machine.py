"""A seeded state machine plays workers, people, the sweeper, the clock and a service against the real ledger.

Workers are replaced but go on calling, requests are delayed or lost, and replies arrive late or never. What
is checked is what the service received.
"""

import itertools
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from counterfoil import Conflict, Principal
from counterfoil.core.action import Action, Site
from counterfoil.core.effect import Ending
from counterfoil.core.errors import LeaseLost, Problem
from counterfoil.core.run import LIVE, MOVING, RunStatus, Usage
from counterfoil.store import admission, approvals, engines, events, ledger, records, runs, stops
from counterfoil.store.admission import Step
from counterfoil.store.database import Database
from counterfoil.store.runs import Owner, Request

LEASE, EXPIRES, THRESHOLD = 10, 100, 100
index = st.integers(0, 11)
mostly = st.sampled_from([True, True, True, False])
tenants = itertools.count()
reached = Counter()


@dataclass(eq=False)
class Leg:
    run: object
    epoch: int
    owner: Owner
    parks: set = field(default_factory=set)


@dataclass(eq=False)
class Attempt:
    leg: Leg
    effect: object
    action: str
    outcome: str | None = None
    is_fenced: bool = False


def pick(items, number):
    return items[-1 - number % len(items)]  # Small numbers, which are the likeliest, pick the newest.


class LedgerMachine(RuleBasedStateMachine):
    def __init__(self, db):
        super().__init__()
        self.db, self.now = db, 1e9
        self.by = Principal("alice", f"tenant-{next(tenants)}", {"operator"})
        self.run_ids, self.legs, self.attempts = [], [], []
        self.approved = {}  # By effect id, the arguments that a person said yes to.
        self.applied = Counter()  # By business action.
        self.applied_keys = set()
        self.calls = {}  # By effect id, the call that proposed it.
        self.begin("a")

    def write(self, work):
        def at_our_time(tx):
            tx._now = self.now
            return work(tx)

        return self.db.write(at_our_time)

    def fenced(self, leg, work):
        return self.write(lambda tx: (runs.fence(tx, leg.run.thread_id, leg.epoch, LEASE), work(tx))[1])

    def listing(self, kind, status=None):
        return self.db.read(lambda tx: records.listing(tx, kind, self.by, status=status, thread=None, limit=1000))

    def current_legs(self):
        def is_current(tx, leg):
            return runs.with_thread(tx, leg.run.id)[1].epoch == leg.epoch

        return self.db.read(lambda tx: [leg for leg in self.legs if is_current(tx, leg)])

    @rule(thread=st.sampled_from("ab"))
    def begin(self, thread):
        def accept(tx):
            locked = runs.open_thread(tx, self.by, thread)
            runs.require_idle(locked, runs.live_run(tx, locked))
            return runs.accept(tx, locked, Request(self.by, thread, "graph", None, "", b"", b""))

        with suppress(Conflict):
            self.run_ids.append(self.write(accept).id)
        self.claim_all()

    @rule()
    def claim_all(self):
        for run_id in self.run_ids:
            owner = Owner(runs.new_id(), LEASE)

            def claim(tx, run_id=run_id, owner=owner):
                run, thread = runs.locked(tx, runs.get(tx, run_id))
                if runs.is_claimable(run, thread, owner, tx.now):
                    return Leg(runs.claim(tx, run, owner), thread.epoch, owner)
                return None

            self.legs += filter(None, [self.write(claim)])

    @rule(
        leg=index,
        key=st.sampled_from(["A", "A", "B", None]),
        task=st.sampled_from("xy"),
        cents=st.sampled_from([50, 500]),
        allowed=mostly,
    )
    def call(self, leg, key, task, cents, allowed):
        leg = pick(self.legs, leg)
        why = "It is large." if cents > THRESHOLD else None
        arguments = {"cents": cents}
        action = Action("pay", key, arguments, str(cents), allowed=allowed, approval_reason=why, expires=EXPIRES)
        self.make_call(leg, action, f"{leg.run.id}{task}")

    def replay(self, effect_id, allowed):
        """The run is woken, and its newest leg comes back to the call."""
        self.claim_all()
        run_id, action, scope = self.calls[effect_id]
        leg = pick([leg for leg in self.legs if leg.run.id == run_id], 0)
        self.make_call(leg, replace(action, allowed=allowed), scope)

    def make_call(self, leg, action, scope):
        site, allowed = Site(scope), action.allowed
        is_current = leg in self.current_legs()
        try:
            verdict = self.fenced(leg, lambda tx: admission.admit(tx, leg.run, action, site, leg.owner))
            started = verdict.effect if verdict.step is Step.SEND else None
            if verdict.step is Step.AWAIT_OUTCOME and verdict.effect.run_id == leg.run.id:
                seen = self.write(lambda tx: ledger.doubt_if_deserted(tx, verdict.effect, leg.owner))
                started = self.fenced(leg, lambda tx: ledger.resend_if_safe(tx, seen, leg.owner, allowed=allowed))
                reached["resend"] += started is not None
        except LeaseLost:
            reached["fenced"] += 1
            return
        reached[verdict.step] += 1
        self.calls.setdefault(verdict.effect.id, (leg.run.id, action, scope))
        if started is not None:
            assert is_current, "a replaced worker started an effect"
            assert allowed
            if started.arguments["cents"] > THRESHOLD:
                assert self.approved.get(started.id) == started.arguments, "sent without its approval"
                reached["approved send"] += 1
            self.attempts.append(Attempt(leg, started, action.key or scope))
        elif verdict.step in (Step.AWAIT_APPROVAL, Step.AWAIT_OUTCOME):
            leg.parks.add(verdict.effect.id)

    @precondition(lambda self: self.attempts)
    @rule(attempt=index, accepts=st.sampled_from([True, True, False]))
    def request_arrives(self, attempt, accepts):
        attempt = pick(self.attempts, attempt)
        if attempt.outcome is None and not attempt.is_fenced:
            attempt.outcome = "applied" if accepts else "declined"
            if accepts:
                self.applied[attempt.action] += 1
                self.applied_keys.add(attempt.effect.idempotency_key)

    @precondition(lambda self: self.attempts)
    @rule(attempt=index, hears=st.booleans())
    def attempt_ends(self, attempt, hears):
        attempt = pick(self.attempts, attempt)
        if hears and attempt.outcome == "applied":
            self.write(lambda tx: ledger.commit(tx, attempt.effect, ledger.Receipt("receipt")))
        elif hears and attempt.outcome == "declined":
            self.write(lambda tx: ledger.fail(tx, attempt.effect, Ending.DECLINED, "No"))
        else:
            self.write(lambda tx: ledger.doubt(tx, attempt.effect, "No reply"))

    @rule(effect=index, waits=mostly, goes_on=mostly, allowed=mostly)
    def look_up(self, effect, waits, goes_on, allowed):
        self.now += waits * (LEASE + 1)
        if not (found := [*self.listing("effect", "started"), *self.listing("effect", "unknown")]):
            return
        sweeper = Owner("sweeper", LEASE)
        effect = self.write(lambda tx: ledger.doubt_if_deserted(tx, pick(found, effect), sweeper))
        if effect.status != "unknown":
            return
        if effect.idempotency_key in self.applied_keys:
            self.write(lambda tx: ledger.commit(tx, effect, ledger.Receipt("receipt")))
            return
        for attempt in self.attempts:  # A final answer: what is still on its way will be refused.
            attempt.is_fenced |= attempt.effect.id == effect.id
        self.write(lambda tx: ledger.clear(tx, effect))
        if goes_on:
            self.replay(effect.id, allowed)

    @rule(approval=index, approve=mostly, goes_on=mostly, allowed=mostly)
    def decide(self, approval, approve, goes_on, allowed):
        if found := self.listing("approval")[::-1]:
            seen = pick(found, approval)
            with suppress(Conflict):
                decided = self.write(
                    lambda tx: approvals.decide_if_pending(tx, seen, self.by, approve=approve, reason="")
                )
                assert seen.status in ("pending", "expired"), "decided twice"
                if decided.status == "approved":
                    self.approved[seen.effect_id] = seen.arguments
            if goes_on:
                self.replay(seen.effect_id, allowed)

    @rule(leg=index, fails=st.sampled_from([False, False, True]))
    def stop(self, leg, fails):
        leg = pick(self.legs, leg)

        def record(tx):
            if fails:
                stops.end(tx, leg.run, RunStatus.FAILED, error=Problem("error", "It broke."))
            elif leg.parks:
                stops.park(tx, leg.run, stops.Pause(leg.parks), leg.owner, Usage())
            else:
                stops.hand_back(tx, leg.run, Usage())

        with suppress(LeaseLost):
            self.fenced(leg, record)

    @rule(run=index, action=st.sampled_from([stops.cancel_if_live, runs.retry_if_failed]))
    def cancel_or_retry(self, run, action):
        with suppress(Conflict):
            self.write(lambda tx: action(tx, runs.get(tx, pick(self.run_ids, run)), self.by))

    @rule(seconds=st.sampled_from([LEASE + 1, LEASE + 1, EXPIRES + 1]))
    def time_passes(self, seconds):
        self.now += seconds
        for approval in self.listing("approval", "pending"):
            self.write(lambda tx, seen=approval: approvals.expire_if_due(tx, seen))
        self.claim_all()

    @invariant()
    def nothing_is_applied_twice(self):
        assert max(self.applied.values(), default=0) <= 1

    @invariant()
    def the_ledger_tells_the_truth(self):
        for effect in self.listing("effect"):
            was_applied = any(a.outcome == "applied" and a.effect.id == effect.id for a in self.attempts)
            if effect.status not in ("started", "unknown"):
                assert was_applied == (effect.status == "committed")

    @invariant()
    def no_run_is_lost(self):
        """Each live run can be claimed, or waits for something that a person or a lookup can settle."""
        found = self.listing("run")
        assert {run.id for run in found} == set(self.run_ids)
        for run in found:
            if run.status in LIVE and run.status not in MOVING:
                waits_for = self.db.read(lambda tx, id=run.id: records.effects_of(tx, id))
                assert any(effect.status in ("proposed", "started", "unknown") for effect in waits_for)

    def teardown(self):
        for thread_id in {run.thread_id for run in self.listing("run")}:
            numbers = [event.seq for event in self.db.read(lambda tx, id=thread_id: events.after(tx, id, 0))]
            assert numbers == list(range(1, len(numbers) + 1))


def test_no_sequence_sends_twice_or_unapproved_or_loses_a_run(db, request):
    database = Database(engines.parse(db), LEASE)
    request.addfinalizer(database.close)
    reached.clear()
    examples = 600 if request.config.getoption("--full") else 100
    limits = settings(
        max_examples=examples,
        phases=[Phase.generate],  # Shrinking replays thousands of transactions; the seed reproduces a failure.
        stateful_step_count=60,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )

    run_state_machine_as_test(seed(2026)(lambda: LedgerMachine(database)), settings=limits)

    wanted = ["resend", "fenced", "approved send", Step.SEND, Step.AWAIT_OUTCOME, Step.DELIVER, Step.DENY]
    assert [what for what in wanted if not reached[what]] == [], "the machine no longer gets this far"
