"""Searching the store by meaning."""

import asyncio
import random
import subprocess
import sys
import threading
from contextlib import ExitStack
from functools import partial

import numpy
import pytest
from langchain_core.embeddings import Embeddings
from langgraph.config import get_store
from langgraph.store.base import PutOp, SearchOp, ensure_embeddings
from langgraph.store.memory import InMemoryStore

from counterfoil import App, AsyncApp, CounterfoilError, InvalidInput, current
from counterfoil.graph import memory_search
from counterfoil.store import schema
from counterfoil.store.state import nearest
from tests.support.agents import STRANGER, pipeline
from tests.support.embedding import DIMS, FACTS, INDEX, Model, embed, on_every_database, recall, remember, through


@pytest.fixture
def indexed(db):
    """Opens an app with the given keys of an index, or with none, and gives the way to its store."""
    with ExitStack() as apps:
        yield lambda **index: apps.enter_context(through(partial(App, db=db, index=index or None)))


def notes():
    draw, words = (
        random.Random(1),
        ["tea", "cat", "peanuts", "rain", "train", "piano", "garden", "chess", "river", "bread"],
    )
    for n in range(40):
        title, *lines = (f"{' '.join(draw.sample(words, 3))} n{n} l{at}" for at in range(4))
        value = {"title": title, "lines": [{"text": it} for it in lines[: n % 4]], "stars": n % 5}
        index = {3: False, 5: ["lines[-1].text", "title"], 6: ["absent"]}.get(n % 8)
        yield ("users", "ann" if n % 3 else "bob"), f"k{n}", value, index


@on_every_database
@pytest.mark.parametrize("fields", [None, ["title", "lines[*].text"]], ids=["whole", "fields"])
def test_results_and_scores_are_those_of_langgraphs_own_store(indexed, fields, monkeypatch):
    monkeypatch.setattr(nearest, "PAGE", 7)
    index = {"embed": lambda texts: numpy.array(embed(texts)) * 3, "dims": DIMS, "fields": fields}

    def search(store):
        for note in notes():
            store.put(*note)
        return [
            store.search(prefix, query=query, filter=filter, **page)
            for query in ("peanuts", "rain in the garden")
            for prefix in [(), ("users", "ann"), ("nobody",)]
            for filter in [None, {"stars": {"$gte": 2}}]
            for page in [{}, {"limit": 2, "offset": 3}, {"limit": 99}, {"limit": 0}]
        ]

    ours = indexed(**index)(search)
    theirs = search(InMemoryStore(index={**index, "embed": lambda texts: index["embed"](texts).tolist()}))

    def scores(items):
        return {(item.namespace, item.key): item.score for item in items}

    assert {None} < set(scores(theirs[2]).values())
    for found, expected in zip(ours, theirs, strict=True):
        assert [item.score for item in found] == pytest.approx([item.score for item in expected], abs=1e-5)
        assert scores(found) == pytest.approx(scores(expected), abs=1e-5)


@on_every_database
def test_pages_hold_each_memory_once_though_scores_are_equal_or_missing(indexed, monkeypatch):
    monkeypatch.setattr(nearest, "PAGE", 3)

    def job(store):
        for key in "hgfedcba":
            store.put(("ann",), key, {"text": "same"}, index=key > "c")
        return [recall(store, limit=2, offset=offset) for offset in range(0, 10, 2)]

    assert indexed(**INDEX)(job) == [["h", "g"], ["f", "e"], ["d", "c"], ["b", "a"], []]


class Sided(Embeddings):
    """Like the models that embed a query and a document differently."""

    def embed_documents(self, texts):
        return embed(texts)

    def embed_query(self, text):
        return embed([text.replace("snacks", "peanuts")])[0]


class OnlyAsync(Embeddings):
    def embed_documents(self, _):
        raise NotImplementedError

    embed_query = embed_documents

    async def aembed_documents(self, texts):
        return embed(texts)

    async def aembed_query(self, text):
        return Sided().embed_query(text)


async def aembed(texts):
    await asyncio.sleep(0)
    return embed([text.replace("snacks", "peanuts") for text in texts])


@pytest.mark.parametrize("model", [Sided(), OnlyAsync(), aembed, ensure_embeddings(aembed), lambda it: aembed(it)])
def test_every_kind_of_model_works_from_sync_and_async_nodes(sqlite_db, model):
    def plain(_):
        remember(get_store())
        return {"log": recall(get_store(), "snacks")}

    async def awaiting(_):
        await get_store().aput(("bob",), "nuts", {"text": "peanuts"})
        return {"log": [item.key for item in await get_store().asearch((), query="snacks", limit=2)]}

    async def blocking(_):
        return {"log": recall(get_store(), "snacks")}

    with App(pipeline(plain, awaiting, blocking), sqlite_db, index={"embed": model}) as app:
        assert app.start({"log": []}).output == {"log": ["allergy", "nuts", "allergy", "allergy"]}


async def test_an_async_function_runs_on_the_graphs_own_loop(sqlite_db):
    loops = set()

    async def bound(texts):
        loops.add(asyncio.get_running_loop())
        return embed(texts)

    async def awaiting(_):
        await get_store().asearch((), query="peanuts")

    graph = pipeline(("plain", lambda _: remember(get_store())), awaiting)
    async with AsyncApp(graph, sqlite_db, index={"embed": bound}) as app:
        assert (await app.start({"log": []})).status == "succeeded"
    assert loops == {asyncio.get_running_loop()}


def test_a_graph_keeps_the_index_of_the_store_that_it_was_compiled_with(make_app):
    def node(_):
        return {"log": remember(get_store()) or recall(get_store())}

    assert make_app(pipeline(node, store=InMemoryStore(index=INDEX))).start({"log": []}).output == {"log": ["allergy"]}


def test_with_no_index_a_query_gives_the_latest_without_scores_and_one_warning(indexed, caplog):
    found = indexed()(lambda store: remember(store) or [store.search((), query="peanuts", limit=1) for _ in "12"])

    assert [(item.key, item.score) for [item] in found] == [("job", None)] * 2
    assert caplog.text.count("Set `store.index`") == 1


@on_every_database
def test_a_search_finds_neither_another_tenants_nor_expired_nor_replaced_memories(indexed):
    within = indexed(embed=(model := Model()))
    within(lambda store: store.put(("ann",), "theirs", {"text": "peanuts"}), by=STRANGER)
    indexed()(lambda store: store.put(("ann",), "their old", {"text": "peanuts too"}), by=STRANGER)

    def job(store):
        remember(store)
        store.put(("ann",), "replaced", {"text": "peanuts"})
        store.put(("ann",), "replaced", {"text": "peanuts"}, index=False)
        for key in ("expired", "refreshed"):
            store.put(("ann",), key, {"text": f"peanuts {key}"}, ttl=10)
        earlier = schema.memories.update().values(expires_at=schema.memories.c.expires_at - 360)
        store._leg.transact(lambda tx: tx.execute(earlier))
        recall(store, "peanuts refreshed")
        store._leg.transact(lambda tx: tx.execute(earlier))
        return recall(store, limit=99)

    found = within(job)

    assert ({*found[:2]}, found[-1], len(found)) == ({"refreshed", "allergy"}, "replaced", 6)
    assert "too" not in str(model.texts)


class TestEarlierMemories:
    @on_every_database
    def test_the_first_search_embeds_those_that_it_could_find_and_leaves_them_as_they_were(self, indexed, monkeypatch):
        monkeypatch.setattr(memory_search, "BATCH", 2)

        def before(store):
            remember(store)
            store.put(("bob",), "k", {"text": "elsewhere"})
            store.put(("ann",), "private", {"text": "unsent"}, index=False)
            store.put(("ann",), "own", {"text": "unsent", "title": "own path"}, index="title")
            return store.get(("ann",), "allergy").dict()

        stored, within = indexed()(before), indexed(embed=(model := Model()), fields=["text"])

        first, second = (within(lambda store: store.search(("ann",), query="peanuts")) for _ in "12")

        assert first[0].dict() == {**stored, "score": pytest.approx(second[0].score)}
        assert [item.key for item in first] == [item.key for item in second]
        assert sorted(model.texts) == sorted([*FACTS.values(), "own path", "peanuts", "peanuts"])

    @on_every_database
    @pytest.mark.parametrize("change", ["nothing", "rounding", "model", "dims", "fields"])
    def test_they_are_embedded_again_when_the_index_changes_and_only_then(self, indexed, change):
        answers = {
            "rounding": lambda texts: [[round(number, 3) for number in vector] for vector in embed(texts)],
            "model": partial(embed, model="second"),  # Under the same name.
            "dims": lambda texts: [vector[:40] for vector in embed(texts)],
        }
        indexed(embed=Model())(remember)
        model = Model(answers.get(change, embed))

        assert indexed(embed=model, fields=["text"] if change == "fields" else None)(recall) == ["allergy"]
        assert len(model.texts) == (1 if change in ("nothing", "rounding") else 5)

    @on_every_database
    def test_one_that_is_replaced_or_deleted_meanwhile_does_not_get_its_old_vector(self, indexed):
        def change(store):
            store.put(("ann",), "allergy", {"text": "cured"})
            store.delete(("ann",), "pet")

        def interfering(texts):
            if len(texts) > 1:
                other(change)
            return embed(texts)

        other, model = indexed(), Model(interfering)
        other(remember)
        within = indexed(embed=model)
        within(recall)

        [cured, *rest] = within(lambda store: store.search((), query='{"text": "cured"}'))
        assert (cured.score, len(rest)) == (pytest.approx(1), 2)

    def test_one_that_the_service_refuses_is_named_with_the_cure(self, indexed):
        def fussy(texts):
            return embed(texts) if "cat" not in str(texts) else 1 / 0

        indexed()(remember)
        within = indexed(embed=fussy)

        with pytest.raises(CounterfoilError, match=r"'pet' in \('ann',\).*index=False.*ZeroDivisionError"):
            within(recall)
        within(lambda store: store.put(("ann",), "pet", {"text": "has a cat"}, index=False))
        assert within(recall) == ["allergy"]


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (lambda _: 1 / 0, "failed: ZeroDivisionError"),
        (lambda _: None, "failed: TypeError"),
        (lambda texts: embed(texts)[1:], "gave 1 for 2"),
        (lambda texts: embed(texts) * 2, "gave 4 for 2"),
        (lambda texts: [embed(texts)[0], [1.0, 2.0]], "a vector of 2 numbers, but the index has 48"),
        (lambda texts: [embed(texts)[0], [float("nan")] * DIMS], "NaN"),
        (lambda texts: [embed(texts)[0], [None] * DIMS], "not a list of numbers"),
        (lambda _: [0.5, 0.5], "a float that is not a list"),
    ],
)
def test_when_the_model_fails_so_does_the_write_and_none_of_it_is_kept(indexed, answer, words):
    within = indexed(embed=(model := Model()))
    within(remember)
    model.answer = answer
    batch = [PutOp(("ann",), "pet", None), PutOp(("ann",), "allergy", {"text": "none"}), PutOp(("ann",), "new", {})]

    with pytest.raises(CounterfoilError, match=words) as caught:
        within(lambda store: store.batch(batch))

    model.answer = embed
    found = within(lambda store: store.search((), query="peanuts"))
    assert (caught.value.code, found[0].key) == ("embedding_failed", "allergy")
    assert {item.key: item.value["text"] for item in found} == FACTS


def test_what_needs_no_vector_works_while_the_service_is_down(indexed):
    def job(store):
        store.put(("a",), "kept", {}, index=False)
        store.delete(("a",), "other")
        return [item.key for item in store.search(())]

    assert indexed(embed=lambda _: 1 / 0)(job) == ["kept"]


@on_every_database
def test_a_vector_of_zeros_scores_zero(indexed):
    within = indexed(embed=lambda texts: [[float("cat" in text), 0] for text in texts])

    found = within(lambda store: remember(store) or [store.search((), query=it, limit=2) for it in ("cat", "dog")])

    assert [[item.score for item in items] for items in found] == [[1, 0], [0, 0]]


@pytest.mark.parametrize("earlier", [False, True], ids=["put", "catching up"])
def test_a_run_that_is_cancelled_while_it_embeds_writes_nothing(make_app, indexed, earlier):
    """The cancel also shows that no transaction is open, since it would wait for that."""
    over = threading.Event()

    def cancelling(texts):
        if "late" in str(texts):
            make_app({}).cancel(current().run_id)
        return embed(texts)

    def put(store):
        store.put(("ann",), "k", {"text": "late"})

    def node(_):
        try:
            (recall if earlier else put)(get_store())
        finally:
            over.set()

    if earlier:
        indexed()(put)

    assert make_app(pipeline(node), index={"embed": cancelling}).start({"log": []}).status == "cancelled"
    assert over.wait(30)
    rows = indexed()(lambda store: store._leg.transact(lambda tx: tx.all(schema.memories.select())))
    assert [row.vectors for row in rows] == [None] * earlier


def test_bad_input_is_refused_and_changes_nothing(indexed):
    within = indexed(**INDEX)
    bad = [
        PutOp(("a",), "k", {}, index={"text": 1}),
        PutOp(("a",), "k", {}, index=[1]),
        PutOp(("a",), "k", {"n": list(range(1001))}, index=["n[*]"]),
        SearchOp(("a",), query=["peanuts"]),
        SearchOp(("a",), query="x" * 2**21),
    ]
    for op in bad:
        with pytest.raises(InvalidInput):
            within(lambda store, op=op: store.batch([PutOp(("a",), "good", {}), op]))

    assert within(lambda store: store.search(())) == []


@pytest.mark.parametrize(
    ("index", "words"),
    [
        ({"dims": 3}, "needs `embed`"),
        ("openai:text-embedding-3-small", "needs `embed`"),
        ({"embed": Sided}, "an instance of Embeddings"),
        ({**INDEX, "dims": "48"}, "`dims` must be a whole number"),
        ({**INDEX, "fields": 7}, "`fields` must be a list"),
        ({**INDEX, "feilds": ["text"]}, "has feilds"),
        ({**INDEX, "distance_type": "l2"}, "scores are cosines"),
    ],
)
def test_a_bad_index_is_refused_at_once(index, words):
    with pytest.raises(InvalidInput, match=words):
        App({}, index=index)


def test_opening_an_app_loads_neither_numpy_nor_the_provider(sqlite_db):
    code = f"""
import sys, counterfoil
counterfoil.App({{}}, {sqlite_db!r}, index={{"embed": "openai:text-embedding-3-small"}}).runs()
print(*sys.modules)"""

    assert not {"numpy", "openai"} & {*subprocess.check_output([sys.executable, "-c", code], text=True).split()}
