"""What a project's `Auth` leaves closed by default: the store, assistants, and streams that outlast their token."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from langgraph.config import get_stream_writer
from langgraph_sdk import Auth
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from counterfoil import current, progress
from tests.server.auth.test_handlers import EMPTY, by_name, ids, quiet, status
from tests.support.agents import pipeline
from tests.support.server import refusal
from tests.support.service import eventually


def remembering():
    def remember(_, runtime):
        user = current().principal.id
        runtime.store.put(("memories", user), "k", {"owner": user, "text": f"of {user}"})

    return pipeline(remember)


def calls_of(store, namespace):
    return [
        lambda: store.get_item(namespace, "k"),
        lambda: store.put_item(namespace, "k", {"text": "forged"}),
        lambda: store.delete_item(namespace, "k"),
        lambda: store.search_items([]),
        store.list_namespaces,
    ]


def test_the_store_is_closed_where_no_handler_opens_it(serve):
    def build():
        auth = by_name()

        @auth.on.store.get
        async def own(ctx, value):
            return value["namespace"] == ("memories", ctx.user.identity)

        return {"agent": remembering(), "auth": auth}

    server = serve(build)
    alice, bob, olga = (server.sdk(authorization=it) for it in ("alice", "bob", "olga operator"))
    alice.runs.wait(None, "agent", input=EMPTY)

    assert [status(call) for call in calls_of(bob.store, ["memories", "alice"])] == [403] * 5
    assert "@auth.on.store" in refusal(alice.store.search_items, [])["detail"]
    assert alice.store.get_item(["memories", "alice"], "k")["value"]["text"] == "of alice"
    assert len(olga.store.search_items([])["items"]) == 1


def test_a_handlers_filter_confines_every_route_of_the_store(serve):
    def build():
        auth = by_name()

        @auth.on
        async def confine(ctx, value):
            value.setdefault("metadata", {})["owner"] = ctx.user.identity
            return {"owner": ctx.user.identity}

        return {"agent": remembering(), "auth": auth}

    server = serve(build)
    alice, bob = server.sdk(authorization="alice"), server.sdk(authorization="bob")
    for user in (bob, alice):
        user.runs.wait(None, "agent", input=EMPTY)
    get, put, delete, search, namespaces = calls_of(bob.store, ["memories", "alice"])

    def texts(found):
        return [item["value"]["text"] for item in found["items"]]

    assert (get(), status(put), status(delete), texts(search())) == (None, 403, 403, ["of bob"])
    assert namespaces() == {"namespaces": [["memories", "bob"]]}
    assert texts(bob.store.search_items([], limit=1)) == ["of bob"]  # Hers is newer, and takes up no place.
    assert texts(bob.store.search_items([], filter={"owner": "alice"})) == []
    assert texts(alice.store.search_items([], filter={"text": "of alice"})) == ["of alice"]

    bob.store.put_item(["notes"], "k", {"text": "with no owner"})
    assert (bob.store.get_item(["notes"], "k")["key"], alice.store.get_item(["notes"], "k")) == ("k", None)
    bob.store.delete_item(["notes"], "k")
    assert bob.store.get_item(["notes"], "k") is None


def test_an_assistant_is_its_creators_until_it_is_shared(serve):
    server = serve(quiet)
    alice, bob, olga = (server.sdk(server.key(*it)) for it in (["alice"], ["bob"], ["olga", "operator"]))
    id = alice.assistants.create("agent", name="hers", context={"token": "secret"})["assistant_id"]

    assert [status(call, id) for call in (bob.assistants.get, bob.assistants.get_versions)] == [404, 404]
    assert status(bob.runs.wait, None, id, input=EMPTY) == 404
    assert [ids(user.assistants.search(), "name") for user in (bob, olga)] == [{"agent"}, {"agent", "hers"}]

    alice.assistants.update(id, metadata={"shared": True})
    assert (bob.runs.wait(None, id, input=EMPTY), status(bob.assistants.update, id, name="his")) == (EMPTY, 403)


class TestAnOpenStream:
    """A token is the name of a file, which holds its user's name and team."""

    @pytest.fixture
    def tokens(self, tmp_path):
        (folder := tmp_path / "tokens").mkdir()
        (folder / "first").write_text("carol red")
        return folder

    @pytest.fixture
    def server(self, serve, service, tokens):
        def build():
            from counterfoil.server.auth import recheck

            recheck.RECHECK_SECONDS = 0.2
            auth = Auth()

            @auth.authenticate
            async def authenticate(authorization):
                token = authorization.split()[-1]
                name, team = (tokens / token).read_text().split()
                (tokens / f"{token}.asked").touch()
                return {"identity": name, "team": team}

            @auth.on.threads
            async def confine(ctx, value):
                value.setdefault("metadata", {})["team"] = ctx.user.team
                return {"team": ctx.user.team}

            def late(_):
                service.wait("go")
                get_stream_writer()("LATE")
                progress("LATE")
                return {"log": ["LATE"]}

            return {"agent": pipeline(late), "auth": auth}

        return serve(build)

    @pytest.fixture
    def socket(self, server):
        server.sdk(authorization="first").threads.create(thread_id="t")
        with connect(f"ws://127.0.0.1:{server.port}/v1/ws", proxy=None) as socket:
            yield socket

    def say(self, socket, action, **payload):
        socket.send(json.dumps({"action": action, "payload": payload or None, "ref": action}))
        while (reply := json.loads(socket.recv(30))).get("ref") != action:
            pass
        assert reply["action"] != "error"

    def last_words(self, socket):
        heard = []
        with pytest.raises(ConnectionClosed) as closed:  # noqa: PT012
            while True:
                heard.append(json.loads(socket.recv(30)))
        return heard[-1]["payload"]["code"], closed.value.rcvd.code

    @pytest.mark.parametrize("change", ["expired", "another user's", "unshared"])
    def test_ends_with_its_access(self, server, service, tokens, socket, change):
        http, body = server.http(authorization="first"), {"assistant_id": "agent", "input": EMPTY}
        run = f"/threads/t/runs/{http.post('/threads/t/runs', json=body).json()['run_id']}"
        requests = [("GET", path, None) for path in ("/threads/t/stream", "/v1/events/stream?thread=t")]
        if change != "unshared":  # A user follows the runs that they began, whatever the filter says of the thread.
            requests += [("GET", f"{run}/{path}", None) for path in ("stream", "join")]
            requests += [("POST", path, body) for path in ("/runs/stream", "/runs/wait")]
        self.say(socket, "hello", token="first")
        self.say(socket, "subscribe", thread="t")

        with ExitStack() as stack:
            replies = [stack.enter_context(http.stream(verb, path, json=json)) for verb, path, json in requests]
            assert {reply.status_code for reply in replies} == {200}
            if change == "expired":
                (tokens / "first").unlink()
            else:
                (tokens / "next").write_text("carol blue" if change == "unshared" else "dan red")
                (tokens / "next").replace(tokens / "first")
            pool = stack.enter_context(ThreadPoolExecutor(len(replies)))
            stack.callback(server.kill)  # Or the pool would wait for a stream that stays open.
            endings = [
                text.splitlines() for text in pool.map(lambda it: it.read().decode().strip(), replies, timeout=30)
            ]
            told = self.last_words(socket)

        code = "unauthenticated" if change == "expired" else "forbidden"
        assert [f'"error":"{code}"' in lines[-1] for lines in endings] == [True] * len(requests)
        assert told == (code, 4401 if change == "expired" else 1013)

    def test_of_the_inbox_ends_too(self, tokens, socket):
        self.say(socket, "hello", token="first")
        self.say(socket, "watch_inbox")

        (tokens / "first").unlink()

        assert self.last_words(socket) == ("unauthenticated", 4401)

    def test_goes_on_under_a_token_that_was_renewed(self, server, service, tokens, socket):
        (tokens / "second").write_text("carol red")
        self.say(socket, "hello", token="first")
        self.say(socket, "subscribe", thread="t")
        self.say(socket, "hello", token="second")
        for name in ("first", "second.asked"):
            (tokens / name).unlink()
        eventually((tokens / "second.asked").exists)

        service.signal("go")
        server.sdk(authorization="second").runs.wait("t", "agent", input=EMPTY)

        while "LATE" not in socket.recv(30):
            pass
