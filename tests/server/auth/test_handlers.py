"""The handlers of a project's `Auth`, among them the examples that the SDK documents, run as they are written."""

import __future__

import inspect
import re
import textwrap
from functools import partial
from types import SimpleNamespace
from uuid import UUID

import httpx
import langgraph_sdk.auth
import pytest
from langgraph_sdk import Auth

from counterfoil import current
from counterfoil.core import limits
from tests.support.agents import agent, call, pipeline
from tests.support.effects import make_refund
from tests.support.server import APPROVE, HELLO, refusal

EMPTY = {"log": []}


def quiet():
    return pipeline(("rest", lambda state: {}))


def by_name():
    """The header is a name and then any permissions."""
    auth = Auth()

    @auth.authenticate
    async def authenticate(authorization):
        name, *permissions = authorization.split()
        return {"identity": name, "permissions": permissions}

    return auth


def example(*words):
    """The first in the SDK's docstrings that has all of these."""
    source = inspect.getsource(langgraph_sdk.auth) + inspect.getsource(Auth.types)
    blocks = re.findall(r"```\w* *\n(.*?)```", source, re.DOTALL)
    return textwrap.dedent(next(block for block in blocks if all(word in block for word in words)))


def auth_from(*examples, **names):
    for text in examples:
        exec(compile(text, "example", "exec", __future__.annotations.compiler_flag), names)
    return names.get("my_auth") or names["auth"]


def status(call, *arguments, **options):
    return refusal(call, *arguments, **options)["status"]


def ids(found, key="thread_id"):
    return {it[key] for it in found}


@pytest.fixture
def serve_auth(serve_on, sqlite_db):
    return lambda make: serve_on(sqlite_db, lambda: {"agent": quiet(), "auth": make()})


def test_the_sdks_basic_example(serve_auth):
    async def verify_token(token):
        return token and {"id": token}

    server = serve_auth(partial(auth_from, example("my_auth = Auth()"), verify_token=verify_token))
    alice, bob = server.sdk(authorization="alice"), server.sdk(authorization="bob")
    assert refusal(server.sdk().threads.create)["detail"] == "Unauthorized"

    thread = alice.threads.create(metadata={"owner": "bob", "topic": "tax"})
    id = thread["thread_id"]
    assert thread["metadata"] == {"owner": "alice", "topic": "tax"}
    assert alice.threads.search() == [alice.threads.get(id)]
    assert (bob.threads.search(metadata={"owner": "alice"}), status(bob.threads.get, id)) == ([], 404)

    assert status(alice.threads.delete, id) == status(alice.assistants.search) == status(alice.crons.search) == 403
    assert status(alice.runs.wait, None, "agent", input=EMPTY) == 403
    steps = [{"updates": [{"values": {"log": [1]}, "as_node": "rest"}]}]
    assert status(alice.threads.create, graph_id="agent", supersteps=steps) == 403  # It is an update by another name.
    assert alice.threads.count() == 1

    alice.store.put_item(["notes"], "k", {"n": 1})
    bob.store.put_item(["alice", "notes"], "k", {"n": 2})
    bob.store.delete_item(["notes"], "k")
    assert alice.store.get_item(["notes"], "k")["value"] == {"n": 1}
    assert [it["namespace"] for it in bob.store.search_items([])["items"]] == [["bob", "alice", "notes"]]
    assert alice.store.list_namespaces() == {"namespaces": [["alice", "notes"]]}
    assert status(server.sdk(authorization="*").store.list_namespaces) == 422


def test_the_sdks_examples_of_handlers(serve_auth):
    names = "deny_all_except_studio", "allow_admin_thread_deletion", "allow_reads", "# Allow thread creation, stamping"
    of_store = "allow_store_put", "allow_store_get", "allow_store_search", "allow_store_delete", "allow_list_ns"
    examples = [example(name) for name in (*names, *of_store)]
    server = serve_auth(lambda: auth_from(*examples, auth=by_name(), Auth=Auth))
    alice, admin = server.sdk(authorization="alice"), server.sdk(authorization="ada admin")

    id = alice.threads.create()["thread_id"]
    assert alice.threads.update(id, metadata={"n": 1})["metadata"] == {"owner": "alice", "n": 1}
    assert status(admin.threads.update, id, metadata={}) == status(admin.threads.get, id) == 404
    assert status(alice.threads.delete, id) == status(alice.threads.update, id, metadata={}, ttl=1) == 403
    assert alice.threads.prune([id]) == {"pruned_count": 0}
    assert status(alice.assistants.create, "agent") == 403
    assert ids(alice.assistants.search(), "name") == {"agent"}
    assert alice.runs.wait(id, "agent", input={"log": [1]}) == alice.runs.wait(None, "agent", input={"log": [1]})
    admin.threads.delete(id)
    assert alice.threads.count() == 0

    alice.store.put_item(["notes"], "k", {"n": 1})
    admin.store.delete_item(["notes"], "k")
    assert admin.store.get_item(["notes"], "k") is None
    assert alice.store.search_items(["notes"])["items"][0]["namespace"] == ["alice", "notes"]
    assert admin.store.list_namespaces(["alice"]) == {"namespaces": []}


@pytest.mark.parametrize("words", [("user_id = verify_token",), ('"display_name": user["name"]',), ("MY_SECRET",)])
def test_the_sdks_examples_of_authenticate(serve_auth, words):
    async def verify_request(method, path, headers):
        return [], {"id": headers[b"authorization"].decode().split()[1], "name": "Alice"}

    def make():
        provider = httpx.MockTransport(lambda request: httpx.Response(200, json={"id": "alice"}))
        return auth_from(
            example(*words),
            auth=Auth(),
            verify_token=lambda header: header.split()[1],
            verify_request=verify_request,
            jwt=SimpleNamespace(decode=lambda *_, **__: {}),
            httpx=SimpleNamespace(AsyncClient=partial(httpx.AsyncClient, transport=provider)),
            InvalidTokenError=ValueError,
            HTTPException=Auth.exceptions.HTTPException,
        )

    server = serve_auth(make)
    assert server.http(authorization="Bearer alice").get("/v1/me").json()["id"] == "alice"
    assert server.http().get("/v1/me").status_code == 401


def test_the_most_specific_handler_decides(serve_auth):
    def make():
        auth = by_name()

        def named(name):
            async def handler(ctx, value):
                kinds = {type(it) for it in [value.get("thread_id"), *(value.get("ids") or ())] if it}
                raise Auth.exceptions.HTTPException(418, f"{name} {ctx.resource}.{ctx.action} {kinds <= {UUID}}")

            return handler

        auth.on(named("global"))
        auth.on(actions="search")(named("action"))
        auth.on.threads(named("resource"))
        auth.on.threads.create(named("both"))
        return auth

    sdk = serve_auth(make).sdk(authorization="alice")
    calls = sdk.threads.create, partial(sdk.threads.search, ids=[str(UUID(int=1))]), sdk.assistants.search
    assert [refusal(it)["detail"] for it in (*calls, sdk.store.list_namespaces)] == [
        "both threads.create True",
        "resource threads.search True",
        "action assistants.search True",
        "global store.list_namespaces True",
    ]


def nested(depth):
    return {"team": "red"} if depth == 0 else {"$or": [{"team": "none"}, nested(depth - 1)]}


def test_filters(serve):
    red, blue, bo = {"team": "red"}, {"team": "blue"}, {"people": {"$contains": "bo"}}
    found_by = {
        "eq": ({"team": {"$eq": "red"}}, "a"),
        "member": ({"people": {"$contains": "ann"}}, "ab"),
        "members": ({"people": {"$contains": ["bo", "ann"]}}, "b"),
        "both": (blue | bo, "b"),
        "true": ({"open": True}, "b"),
        "all": (None, "abcd"),
        "or": ({"$or": [red, bo]}, "abd"),
        "or-beside": ({"$or": [red, bo], "open": True}, "b"),
        "or-of-two-keys": ({"$or": [red | {"open": 1}, blue | bo]}, "ab"),
        "or-unindexed": ({"$or": [blue, {"open": None}]}, "bc"),
        "or-anything": ({"$or": [red, {}]}, "abcd"),
        "and": ({"$and": [bo, {"people": {"$contains": "ann"}}]}, "b"),
        "and-never": ({"$and": [red, blue]}, ""),
        "and-in-or": ({"$or": [{"$and": [blue, bo]}, red]}, "ab"),
        "or-in-and": ({"$and": [{"$or": [red, blue]}, {"$or": [bo, {"open": None}]}]}, "b"),
        "deepest": (nested(limits.FILTER_DEPTH), "a"),
        "widest": ({"$or": [*({"team": it} for it in range(limits.FILTER_TERMS - 2)), red]}, "a"),
    }
    refused = {
        "unknown": {"team": {"$ne": "red"}},
        "unknown-in-or": {"$or": [red, {"team": {"$ne": "red"}}]},
        "not": {"$not": red},
        "or-of-none": {"$or": [red, None]},
        "empty-and": {"$and": []},
        "or-of-dict": {"$or": red},
        "too-deep": nested(limits.FILTER_DEPTH + 1),
        "too-wide": {"$or": [red] * limits.FILTER_TERMS},
        "text": "red",
    }

    def build():
        auth, filters = by_name(), refused | {user: filter for user, (filter, _) in found_by.items()}

        @auth.on
        async def confine(ctx, value):
            if ctx.user.identity == "stamped":
                value["metadata"]["team"] = "blue"
                return None
            return filters[ctx.user.identity]

        return {"agent": quiet(), "auth": auth}

    server = serve(build)
    maker = server.sdk(authorization="all")
    things = {
        "a": {"team": "red", "people": ["ann"], "open": 1},
        "b": {"team": "blue", "people": ["ann", "bo"], "open": True},
        "c": {"team": ["red"], "people": "ann", "open": None},
        "d": {"people": ["bo"]},
    }
    paths = {}
    for name, metadata in things.items():
        maker.threads.create(thread_id=name, metadata=metadata)
        assistant = maker.assistants.create("agent", name=name, metadata=metadata)["assistant_id"]
        cron = maker.crons.create("agent", schedule="0 0 29 2 *", metadata=metadata | {"name": name})["cron_id"]
        maker.store.put_item(["things"], name, metadata)
        paths[name] = [f"/threads/{name}", f"/assistants/{assistant}", f"/runs/crons/{cron}"]

    http = server.http()

    def post(path, user, **body):
        return http.post(path, json=body, headers={"authorization": user}).json()

    for user, (_, names) in found_by.items():
        assert ids(post("/threads/search", user)) == set(names), user
        assert ids(post("/threads/search", user, offset=1, limit=1, sort_order="asc")) == set(names[1:2])
        assert post("/threads/count", user) == post("/runs/crons/count", user) == len(names)
        assert ids(post("/assistants/search", user), "name") == {"agent", *names}
        assert {it["metadata"]["name"] for it in post("/runs/crons/search", user)} == set(names)
        assert ids(post("/store/items/search", user)["items"], "key") == set(names)
        for name in things:
            statuses = {http.get(path, headers={"authorization": user}).status_code for path in paths[name]}
            assert statuses == {200 if name in names else 404}, (user, name)
    for path in paths["c"]:
        assert http.patch(path, json={"metadata": {}}, headers={"authorization": "or"}).status_code == 404
        assert http.delete(path, headers={"authorization": "or"}).status_code == 404
    assert post("/threads/c/runs/wait", "or", assistant_id="agent", input={})["status"] == 404
    assert post("/threads/d/runs", "or", assistant_id="agent", input={})["thread_id"] == "d"
    assert ids(post("/threads/search", "stamped")) == {"b"}
    assert ids(post("/assistants/search", "stamped"), "name") == {"agent", "b"}
    assert {user: post("/threads/search", user)["status"] for user in refused} == dict.fromkeys(refused, 403)
    assert "only $eq, $contains, $or and $and" in server.log


def test_without_a_handler_a_thing_is_its_creators_and_the_operators(serve_auth):
    server = serve_auth(by_name)
    alice, bob, olga = (server.sdk(authorization=it) for it in ("alice", "bob", "olga operator"))
    id = alice.threads.create()["thread_id"]

    assert (status(bob.threads.get, id), bob.threads.search(), ids(olga.threads.search())) == (403, [], {id})
    assert status(alice.assistants.update, "agent", name="Mine") == 403
    assert olga.assistants.update("agent", name="Ours")["version"] == 2


def test_an_approver_whom_the_filter_shuts_out_resumes_a_factorys_run_as_its_requester(serve_on, sqlite_db, service):
    def build():
        auth = by_name()

        @auth.on
        async def confine(ctx, value):
            value.setdefault("metadata", {})["owner"] = ctx.user.identity
            return {"owner": ctx.user.identity}

        def factory(config):
            given, refund = config["configurable"], make_refund(service, approve=True, role="finance")
            user = given["langgraph_auth_user"].identity
            return pipeline(("pay", lambda _: refund(given["order"], 5) and {"log": [user, current().principal.id]}))

        return {"agent": factory, "auth": auth}

    server = serve_on(sqlite_db, build)
    alice, eve, bob = (server.sdk(authorization=it) for it in ("alice", "eve", "bob finance"))
    thread = alice.threads.create()["thread_id"]
    [shown] = alice.runs.wait(thread, "agent", input=EMPTY, context={"order": "A"})["__interrupt__"]
    server.restart()  # The new process has not called the factory.
    resume = {"resume": {shown["id"]: APPROVE}}

    assert [status(it.runs.wait, thread, "agent", command=resume) for it in (alice, eve)] == [403, 404]
    assert status(bob.runs.wait, thread, "agent", command={**resume, "update": {"log": ["his"]}}) == 404
    assert bob.runs.wait(thread, "agent", command=resume, context={"order": "B"}) == {}
    assert alice.threads.get(thread)["values"] == {"log": ["alice", "alice"]}
    assert status(bob.runs.wait, thread, "agent", command=resume) == 409
    assert (alice.threads.get(thread)["metadata"]["owner"], status(bob.threads.get, thread)) == ("alice", 404)
    assert service.received() == [{"order": "A", "cents": 5}]


def test_v1_is_no_way_round_the_handlers(serve_on, sqlite_db, service):
    def build():
        auth = by_name()

        @auth.on.threads
        async def confine(ctx, value):
            assert f"no-{ctx.action}" not in ctx.permissions
            value.setdefault("metadata", {})["team"] = team = "blue" if "blue" in ctx.permissions else "red"
            return {"team": team}

        return {"agent": agent([make_refund(service, approve=True)], call("refund", order="A", cents=5)), "auth": auth}

    server = serve_on(sqlite_db, build)
    http = server.http(authorization="alice")
    start = {"json": {"input": HELLO, "thread": "t", "wait": True}, "headers": {"idempotency-key": "k"}}
    run = http.post("/v1/runs", **start).json()
    approval = f"/v1/approvals/{run['approvals'][0]['id']}"
    assert http.get("/threads/t").json()["metadata"]["team"] == "red"
    fork = {"thread": "t", "checkpoint": http.get("/threads/t/state").json()["checkpoint_id"]}
    reads = f"/v1/runs/{run['id']}", approval, f"/v1/effects/{run['effects'][0]['id']}"
    reads += tuple(f"/v1/{it}?thread=t" for it in ("events", "events/stream", "checkpoints", "ids"))
    rows = [
        *(("read", "GET", path, {}) for path in reads),
        ("create_run", "POST", "/v1/runs", {"json": {"input": HELLO, "thread": "t", "supersede": True}}),
        ("create_run", "POST", "/v1/runs", start),
        *(("create_run", "POST", it, {}) for it in (f"{approval}/approve", f"{approval}/reject", f"{reads[0]}/retry")),
        *((action, "POST", "/v1/forks", {"json": fork}) for action in ("create_run", "update")),
        ("update", "POST", f"{reads[0]}/cancel", {}),
    ]

    for action, method, path, given in rows:  # The thread is her own, so only the handler is in the way.
        for user, wanted in ((f"alice no-{action}", 403), ("alice blue", 404)):
            headers = {**given.get("headers", {}), "authorization": user}
            with http.stream(method, path, json=given.get("json"), headers=headers) as reply:
                assert reply.status_code == wanted, (path, user)
    for path in ("/v1/runs", "/v1/approvals", "/v1/effects"):
        assert len(http.get(path).json()["items"]) == 1
        assert http.get(path, headers={"authorization": "alice blue"}).json()["items"] == []
        assert not http.get(path, headers={"authorization": "alice no-search"}).json().get("items")

    def first_page(user, path, search):
        page = http.get(path, params={"limit": 1, "search": search}, headers={"authorization": user}).json()
        return [it["thread"] for it in page["items"]], page["next"] is not None

    for thread, user in (("blue", "alice blue"), ("t2", "alice"), ("t3", "alice"), ("t4", "alice")):
        http.post("/v1/runs", json=start["json"] | {"thread": thread}, headers={"authorization": user})
    for path, text in (("/v1/runs", "hello"), ("/v1/approvals", "refund"), ("/v1/effects", "refund")):
        # Not even the cursor tells whether something that the handler hides has the text.
        assert first_page("alice blue", path, text) == (["blue"], False)
        assert first_page("alice", path, text) == (["t4"], True)

    assert http.get(reads[0], headers={"authorization": "olga operator blue"}).is_success
    for kind in ({}, {"content-type": "application/x-www-form-urlencoded"}):  # What another site's page could send.
        assert http.post(f"{approval}/approve", headers={"origin": "https://other.example", **kind}).status_code == 415

    assert service.count() == 0
    assert http.post(f"{approval}/approve", json={"wait": True}).json()["status"] == "succeeded"
    assert service.count() == 1
