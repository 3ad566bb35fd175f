"""The store that nodes and tools are given."""

import threading
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import pytest
from langchain.tools import ToolRuntime
from langgraph.config import get_store
from langgraph.store.base import GetOp, InvalidNamespaceError, PutOp, SearchOp
from langgraph.store.memory import InMemoryStore
from langgraph.types import interrupt
from pydantic import SecretStr

from counterfoil import InvalidInput, current, effect
from counterfoil.store import schema
from counterfoil.store.state import memories
from tests.support.agents import HELLO, STRANGER, agent, call, pipeline, tool_messages
from tests.support.embedding import through

ITEMS = [
    (("users", "ann"), "a", {"kind": "note", "stars": 1, "about": {"city": "Oslo"}, "tags": ["x", "y"]}),
    (("users", "ann"), "b", {"kind": "note", "stars": 2.5, "about": {"city": "Rome", "zip": 1}}),
    (("users", "ann", "old"), "a", {"kind": "fact", "stars": 3, "tags": ["x"]}),
    (("users", "anna"), "a", {"kind": "fact", "stars": 4, "done": True}),
    (("users", "Ann"), "a", {"kind": None, "stars": 5}),
    (("teams", "ann"), "é", {"stars": 6}),
    (("te%", '_",', "é😀"), "", {"stars": 7}),
]


@pytest.fixture
def within(make_app):
    with through(make_app) as within:
        yield within


def fill(store):
    for item in ITEMS:
        store.put(*item)
    return store


def found(items):
    return sorted((item.namespace, item.key, repr(sorted(item.value.items()))) for item in items)


def test_searches_find_what_langgraphs_own_store_finds(within):
    prefixes = [(), ("users",), ("users", "ann"), ("user",), ("te%",), ("te%", '_",'), ("t_ams",)]
    filters = [
        None,
        {"kind": "note"},
        {"kind": None},
        {"kind": {"$ne": "note"}},
        {"kind": "fact", "done": True},
        {"stars": {"$eq": 3}},
        {"stars": {"$gt": 1, "$lte": 4}},
        {"stars": {"$gte": 2.5, "$lt": 5}},
        {"about": {"city": "Rome"}},
        {"tags": ("x",)},
    ]

    def search(store):
        fill(store)
        return [found(store.search(prefix, filter=filter)) for prefix in prefixes for filter in filters]

    assert within(search) == search(InMemoryStore())


def test_namespaces_are_listed_as_by_langgraphs_own_store(within):
    queries = [
        {},
        {"prefix": ("users", "ann")},
        {"prefix": ("*", "ann")},
        {"suffix": ("ann",)},
        {"suffix": ("ann", "*"), "prefix": ("users",)},
        {"suffix": ("a", "b", "c", "d")},
        {"max_depth": 1},
        {"max_depth": 2, "offset": 1, "limit": 3},
    ]

    def listed(store):
        fill(store)
        return [store.list_namespaces(**query) for query in queries]

    assert within(listed) == listed(InMemoryStore())


@pytest.mark.parametrize("filter", [None, {"stars": {"$gt": 0}}])
def test_pages_hold_each_item_once_with_the_latest_first(within, filter):
    pages = within(lambda s: fill(s) and [s.search((), filter=filter, offset=n, limit=3) for n in (0, 3, 6, 9)])

    assert [[item.value["stars"] for item in page] for page in pages] == [[7, 6, 5], [4, 3, 2.5], [1], []]


def test_an_item_is_kept_between_runs_replaced_and_deleted(within):
    within(lambda store: store.put(("a",), "k", {"day": date(2030, 1, 2), "text": "nul\0"}))
    first = within(lambda store: store.get(("a",), "k"))
    second = within(lambda store: store.put(("a",), "k", {"n": 2}) or store.get(("a",), "k"))

    assert (first.value, second.value) == ({"day": "2030-01-02", "text": "nul\0"}, {"n": 2})
    assert second.created_at == first.created_at < second.updated_at
    assert within(lambda s: [s.delete(("a",), "k"), s.get(("a",), "k"), s.list_namespaces()]) == [None, None, []]


class TestTtl:
    @staticmethod
    def pass_minutes(store, minutes):
        earlier = schema.memories.update().values(expires_at=schema.memories.c.expires_at - minutes * 60)
        store._leg.transact(lambda tx: tx.execute(earlier))

    def test_an_expired_item_is_gone_before_it_is_purged(self, within):
        def job(store):
            store.put(("brief",), "k", {}, ttl=10)
            store.put(("lasting",), "k", {})
            self.pass_minutes(store, 11)
            seen = store.get(("brief",), "k"), len(store.search(())), store.list_namespaces()
            store._leg.transact(memories.purge_expired)
            return seen, store._leg.transact(lambda tx: len(tx.all(schema.memories.select())))

        assert within(job) == ((None, 1, [("lasting",)]), 1)

    @pytest.mark.parametrize("refresh", [True, False])
    def test_a_read_extends_it_unless_told_not_to(self, within, refresh):
        def job(store):
            store.put(("got",), "k", {}, ttl=10)
            store.put(("searched",), "k", {}, ttl=10)
            self.pass_minutes(store, 6)
            store.get(("got",), "k", refresh_ttl=refresh)
            store.search(("searched",), refresh_ttl=refresh)
            self.pass_minutes(store, 6)
            return store.list_namespaces()

        assert within(job) == ([("got",), ("searched",)] if refresh else [])


def test_a_tenant_reaches_only_its_own_whatever_namespace_it_names(within):
    namespaces = [("default",), ("default", "users"), ("users", "ann"), ("*",), ("%",)]
    before = within(lambda store: found(fill(store).search(())))

    def look_and_write(store):
        seen = [store.get(("users", "ann"), "a"), *store.list_namespaces(), *store.list_namespaces(prefix=("*",))]
        seen += [item for prefix in [(), *namespaces] for item in store.search(prefix)]
        for namespace in namespaces:
            store.put(namespace, "a", {"theirs": True})
            store.delete(namespace, "b")
        return seen

    assert within(look_and_write, by=STRANGER) == [None]
    assert within(lambda store: found(store.search(()))) == before


def test_a_cancelled_run_writes_nothing_more(make_app, within):
    over = threading.Event()

    def late(_):
        try:
            make_app({}).cancel(current().run_id)
            get_store().put(("a",), "k", {})
        finally:
            over.set()

    assert make_app(pipeline(late)).start({"log": []}).status == "cancelled"
    assert over.wait(30)
    assert within(lambda store: store.search((), limit=1)) == []


def test_a_value_is_stored_and_found_as_the_json_of_langgraphs_server(within):
    odd = {"photo": b"\xfb\xff", "price": Decimal("10.50"), "score": float("nan"), "text": "half \ud83d"}
    within(lambda store: store.put(("a",), "k", odd))

    [found] = within(lambda store: store.search(("a",), filter={"price": Decimal("10.5")}))
    assert found.value == {"photo": "+/8=", "price": 10.5, "score": None, "text": "half ?"}


def test_a_decimal_never_loses_digits(within):
    amounts = [Decimal("12345678901234567.89"), Decimal("1E-400"), Decimal("1E+400")]
    within(lambda store: store.put(("a",), "k", {"first": amounts[0], "all": amounts}))

    [found] = within(lambda store: store.search(("a",), filter={"first": amounts[0]}))
    assert [Decimal(it) for it in found.value["all"]] == amounts


def test_bad_input_is_refused_and_changes_nothing(within):
    good, cycle = PutOp(("a",), "good", {}), {}
    cycle["self"] = cycle
    bad = [
        PutOp(("a",), "k", {"lock": threading.Lock()}),
        PutOp(("a",), "k", {"text": "x" * 2**20}),
        PutOp(("a",), "k", {"secret": SecretStr("x")}),
        PutOp(("a",), "k", cycle),
        PutOp(("a",), "k", float("nan")),
        PutOp(("a",), "k", {}, ttl=-1),
        PutOp(("a",), "k", {}, ttl="soon"),
        PutOp(("a",), "k" * 5000, {}),
        PutOp(("a",), "k\0", {}),
        PutOp(("a",), 7, {}),
        PutOp("ann", "k", {}),
        GetOp(("a",), "\ud800"),
        SearchOp(("a",), limit=-1),
        SearchOp(("a",), limit=None),
        SearchOp(("a",), offset=2**70),
        SearchOp(("a",), filter="kind"),
        SearchOp(("nothing",), filter={"n": {"$in": [1]}}),
    ]
    for op in bad:
        with pytest.raises(InvalidInput):
            within(lambda store, op=op: store.batch([good, op]))
    with pytest.raises(InvalidNamespaceError):
        within(lambda store: store.batch([good, PutOp(("a", 7), "k", {})]))

    assert within(lambda store: store.search(())) == []


def test_async_nodes_and_subgraphs_share_it(make_app):
    async def write(_):
        await get_store().aput(("a",), "k", {"n": 1})

    async def read(_):
        return {"log": [(await get_store().aget(("a",), "k")).value]}

    app = make_app(pipeline(write, ("child", pipeline(read, store=InMemoryStore())), store=InMemoryStore()))

    assert app.start({"log": []}).output == {"log": [{"n": 1}]}


@dataclass
class Customer:
    name: str


@pytest.mark.parametrize("context", [Customer("ann"), {"name": "ann"}], ids=["object", "dict"])
def test_a_tool_has_its_store_and_context_after_a_pause_and_in_a_new_app(make_app, context):
    def remember(fact: str, runtime: ToolRuntime[Customer]) -> str:
        """Remember a fact."""
        runtime.store.put(("facts", runtime.context.name), "k", {"fact": fact})
        return interrupt("Kept?")

    @effect(key=None, approve=True)
    def recite(runtime: ToolRuntime[Customer]) -> str:
        """Recite it."""
        assert current().context == runtime.context == Customer("ann")
        return runtime.store.get(("facts", runtime.context.name), "k").value["fact"]

    def new_app():
        return make_app(
            agent([remember, recite], call("remember", fact="tea"), call("recite"), context_schema=Customer)
        )

    run = new_app().start(HELLO, context=context)
    run = new_app().answer(run.questions[0].id, "kept")
    run = new_app().approve(run.approvals[0].id)

    assert [message.content for message in tool_messages(run)] == ["kept", "tea"]
