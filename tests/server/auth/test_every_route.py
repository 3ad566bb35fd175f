"""Every route, tried on one user's things by a colleague, another tenant, a service, an auditor and nobody."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace

import pytest
from fastapi.routing import iter_route_contexts
from langgraph.func import entrypoint
from langgraph.types import interrupt
from langgraph_sdk import Auth

from counterfoil import Declined, current, undo
from counterfoil.server.app import routes_for
from counterfoil.server.manifest import ServerManifest
from counterfoil.store import schema
from tests.support.agents import pipeline
from tests.support.effects import make_refund
from tests.support.server import APPROVE
from tests.support.trips import Trips

SECRET = "s3cret"  # In everything of the owner's.
MARKED, YEARLY = {"note": SECRET}, "0 0 1 1 *"
USERS = {
    "owner": ("alice", "default", []),
    "operator": ("olga", "default", ["operator"]),
    "colleague": ("carol", "default", []),
    "stranger": ("alice", "elsewhere", ["operator"]),
    "service": ("alice", "default", ["service", "finance"]),  # Even the owner's name and another role give it nothing.
    "auditor": ("alice", "default", ["auditor", "finance", "vouch:operator"]),
}

# What others get. With API keys, a colleague's 404 is a 403 that tells them whom to ask.
REFUSED = "404"
NOTHING = "a list or a count, with nothing of the owner's in it"
OWN = "success, for it concerns only what is theirs"
NAMED = "as REFUSED for a colleague, while another tenant makes its own under that name"
UNSEEN = "404, also with API keys"
STORE = "as OWN, but with API keys it needs an operator"
OPERATORS = "as OWN, but it needs an operator"
TOLD = "200, with a refusal as the tool's error"
MOVED = "307, even for nobody"
PUBLIC = "200, even for nobody"
SSO = "404 for everyone, since this server has no single sign-on. tests/server/sso has one that does"


@dataclass(frozen=True)
class Row:
    """`route` is as in the OpenAPI document. Braces, there and in `given`, name something of `Things`."""

    route: str
    others: str
    given: object = None
    query: dict = field(default_factory=dict)
    by: str = "owner"


THREAD, RUN, ASSISTANT = "/threads/{thread_id}", "/threads/{thread_id}/runs/{run_id}", "/assistants/{assistant_id}"
PLAIN = {"assistant_id": "quiet", "input": {"log": []}}
OVER = {**PLAIN, "multitask_strategy": "interrupt"}
RESUME = {"assistant_id": "paying", "command": {"resume": {"{approval}": APPROVE}}}
AS_ASSISTANT = {**PLAIN, "assistant_id": "{assistant_id}"}
ITEM = {"namespace": ["alice", "notes"], "key": "{item}"}
CALL = {"jsonrpc": "2.0", "id": 1, "method": "tools/call"}
ON_THREAD = {"thread": "{thread_id}"}
SIGNAL, COMPLETE = "POST /v1/threads/{thread}/signals/{name}", "POST /v1/completions"

ROWS = [
    *(Row(f"GET {path}", PUBLIC) for path in ("/", "/ok", "/ready", "/info", "/openapi.json", "/asyncapi.json")),
    Row("GET /console", MOVED),
    Row("GET /console/{path}", PUBLIC),
    Row("GET /console/sso", PUBLIC),
    *(Row(f"GET /console/sso/{it}", SSO) for it in ("sign-in", "callback")),
    *(Row(f"POST /console/sso/{it}", SSO) for it in ("sign-out", "back-channel-logout")),
    Row("GET /metrics", OPERATORS, by="operator"),
    Row("POST /assistants", OWN, {"graph_id": "quiet"}),
    Row("POST /assistants/search", NOTHING, {"metadata": MARKED}),
    Row("POST /assistants/count", NOTHING, {"metadata": MARKED}),
    *(Row(f"GET {ASSISTANT}{end}", UNSEEN) for end in ("", "/schemas", "/graph", "/subgraphs")),
    Row(f"GET {ASSISTANT}/subgraphs/{{namespace}}", UNSEEN),
    Row(f"POST {ASSISTANT}/versions", UNSEEN, {}),
    Row(f"PATCH {ASSISTANT}", UNSEEN, {"name": "Renamed"}),
    Row(f"POST {ASSISTANT}/latest", UNSEEN, {"version": 1}),
    Row(f"DELETE {ASSISTANT}", UNSEEN, query={"delete_threads": "true"}),
    Row("POST /threads", OWN, {}),
    Row("POST /threads", NAMED, {"thread_id": "{another}", "if_exists": "do_nothing"}),
    Row("POST /threads/search", NOTHING, {"limit": 100}),
    Row("POST /threads/search", NOTHING, {"ids": ["{thread_id}"], "metadata": MARKED, "values": {"log": [SECRET]}}),
    Row("POST /threads/count", NOTHING, {"metadata": MARKED}),
    Row("POST /threads/prune", OWN, {"thread_ids": ["{thread_id}"]}),
    *(Row(f"GET {THREAD}{end}", REFUSED) for end in ("", "/state", "/history", "/stream", "/runs")),
    Row(f"GET {THREAD}/state/{{checkpoint_id}}", REFUSED),
    Row(f"POST {THREAD}/state/checkpoint", REFUSED, {"checkpoint": {"checkpoint_id": "{checkpoint_id}"}}),
    Row(f"POST {THREAD}/history", REFUSED, {}),
    Row(f"POST {THREAD}/state", REFUSED, {"values": {"log": ["edited"]}}),
    Row(f"PATCH {THREAD}", REFUSED, {"metadata": {"owner": "carol"}}),
    Row(f"PATCH {THREAD}", REFUSED, {"ttl": {"ttl": 60}}),
    Row(f"POST {THREAD}/copy", REFUSED),
    Row(f"DELETE {THREAD}", REFUSED),
    *(Row(f"POST {THREAD}{end}", OWN, {}) for end in ("/commands", "/stream/events")),
    *(Row(f"POST {THREAD}/runs{end}", REFUSED, body) for end in ("", "/wait", "/stream") for body in (OVER, RESUME)),
    *(Row(f"POST /runs{end}", OWN, PLAIN) for end in ("", "/wait", "/stream")),
    Row("POST /runs/wait", UNSEEN, AS_ASSISTANT),
    Row("POST /runs/batch", REFUSED, [{**OVER, "thread_id": "{thread_id}"}]),
    Row("POST /runs/batch", NAMED, [{**PLAIN, "thread_id": "{another}", "if_not_exists": "create"}]),
    *(Row(f"GET {RUN}{end}", REFUSED) for end in ("", "/join", "/stream")),
    Row(f"POST {RUN}/cancel", REFUSED, query={"action": "rollback"}),
    Row(f"DELETE {RUN}", REFUSED),
    Row("POST /runs/cancel", REFUSED, {"thread_id": "{thread_id}", "run_ids": ["{run_id}"]}),
    Row("POST /runs/cancel", OWN, {"status": "all", "thread_id": "{delayed}"}),
    Row("POST /runs/crons", OWN, {**PLAIN, "schedule": YEARLY}),
    Row("POST /runs/crons", UNSEEN, {**AS_ASSISTANT, "schedule": YEARLY}),
    Row(f"POST {THREAD}/runs/crons", REFUSED, {**PLAIN, "schedule": YEARLY}),
    Row("POST /runs/crons/search", NOTHING, {"limit": 100}),
    Row("POST /runs/crons/count", NOTHING, {"metadata": MARKED}),
    Row("GET /runs/crons/{cron_id}", REFUSED),
    Row("PATCH /runs/crons/{cron_id}", REFUSED, {"enabled": False}),
    Row("DELETE /runs/crons/{cron_id}", REFUSED),
    Row("GET /store/items", STORE, query={"namespace": "alice.notes", "key": "{item}"}),
    Row("POST /store/items/search", STORE, {"namespace_prefix": []}),
    Row("POST /store/namespaces", STORE, {}),
    Row("PUT /store/items", STORE, {**ITEM, "value": {"note": "changed"}}),
    Row("DELETE /store/items", STORE, ITEM),
    *(Row(f"GET /v1/{end}", OWN) for end in ("me", "graphs")),
    Row("GET /v1/reliability", OPERATORS, query={"graph": "quiet"}, by="operator"),
    Row("GET /v1/traces", NOTHING),
    Row("GET /v1/graphs/input", OWN, query={"graph": "quiet"}),
    Row("GET /v1/conversations", NOTHING),
    Row("GET /v1/conversations", REFUSED, query=ON_THREAD),
    Row("GET /v1/audit", OPERATORS, by="operator"),
    *(Row(f"GET /v1/{end}", REFUSED) for end in ("runs/{id}/graph", "runs/{id}/budget", "approvals/{id}/background")),
    *(Row(f"GET /v1/runs/{{id}}/{end}", REFUSED) for end in ("steps", "family")),
    Row("GET /v1/runs/{id}/state", REFUSED, query={"checkpoint": "{checkpoint_id}"}),
    Row("GET /v1/ids/{start}", UNSEEN),
    Row("GET /v1/traces/{id}", REFUSED),
    Row("GET /v1/policies/{hash}", OPERATORS, by="operator"),
    *(Row(f"GET /v1/{kind}s", NOTHING) for kind in ("run", "approval", "question", "effect")),
    *(Row(f"GET /v1/{kind}s", NOTHING, query=ON_THREAD) for kind in ("run", "approval", "effect")),
    *(Row(f"GET /v1/{kind}s/{{id}}", REFUSED) for kind in ("run", "approval", "question", "effect")),
    *(Row(f"GET /v1/{end}", REFUSED, query=ON_THREAD) for end in ("events", "events/stream", "checkpoints", "ids")),
    Row("POST /v1/runs", OWN, {"graph": "quiet", "input": {"log": []}}),
    Row("POST /v1/runs", NAMED, {"graph": "quiet", "input": {"log": []}, "thread": "{another}", "supersede": True}),
    Row("POST /v1/forks", REFUSED, {**ON_THREAD, "checkpoint": "{checkpoint_id}"}),
    *(Row(f"POST /v1/{end}", REFUSED) for end in ("runs/{id}/cancel", "runs/{id}/retry")),
    *(Row(f"POST /v1/approvals/{{id}}/{end}", REFUSED) for end in ("approve", "reject")),
    Row("POST /v1/approvals/{id}/same", REFUSED, by="operator"),
    Row("POST /v1/questions/{id}/answer", REFUSED, {"value": "yes"}),
    Row("GET /v1/effects/{id}/background", REFUSED),
    Row("POST /v1/effects/{id}/resolve", REFUSED, {"outcome": "never_applied"}, by="operator"),
    *(Row(f"{verb} /v1/{kind}s/{{id}}/undo", REFUSED) for verb in ("GET", "POST") for kind in ("run", "effect")),
    Row("POST /v1/effects/{id}/dismiss", REFUSED, by="operator"),
    Row("GET /v1/inbox", NOTHING),
    Row("GET /v1/inbox", NOTHING, query={"search": SECRET}),
    Row("GET /v1/waits", NOTHING),
    Row("GET /v1/waits", NOTHING, query=ON_THREAD),
    Row(SIGNAL, REFUSED, {"value": SECRET}),
    Row(COMPLETE, OPERATORS, {"reference": "t1", "outcome": "declined"}, by="operator"),
    Row("POST /mcp", OWN, {**CALL, "params": {"name": "quiet", "arguments": {"log": []}}}),
    Row("POST /mcp/", OWN, {**CALL, "params": {"name": "quiet", "arguments": {"log": []}}}),
    Row("POST /mcp", TOLD, {**CALL, "params": {"name": "counterfoil_get_run", "arguments": {"run_id": "{run}"}}}),
]
AUDITORS = {
    *(f"GET /v1/{end}" for end in ("me", "audit", "approvals", "approvals/{id}", "effects", "effects/{id}")),
    "GET /v1/effects/{id}/background",
    "GET /v1/ids/{start}",
}
ENDLESS = (f"GET {THREAD}/stream", "GET /v1/events/stream")


def graphs(service):
    def doubt():
        raise TimeoutError

    approved, doubtful = make_refund(service, approve=True), make_refund(service, then=doubt, name="doubtful")

    plain = make_refund(service, name="plain")

    def pay(state):
        return {"log": [approved(f"{SECRET}-{current().run_id}", 5)]}

    def lose(state):
        return {"log": [doubtful(f"{SECRET}-{current().run_id}", 5)]}

    def ask(state):
        return {"log": [interrupt(SECRET)]}

    def repeat(state):
        order = f"{SECRET}-{current().run_id}"
        return {"log": [plain(order, 5), plain(order.upper(), 5)]}

    def fail(state):
        raise ValueError(SECRET)

    def rest(state):
        return {}

    def refuse():
        raise Declined(SECRET)

    trips = Trips(service, unbook={"then": refuse})

    @entrypoint()
    def trip(state):
        trips.book(f"{SECRET}-{current().run_id}")
        undo()

    nodes = {"paying": pay, "losing": lose, "asking": ask, "failing": fail, "quiet": rest, "repeating": repeat}
    return {name: pipeline(node) for name, node in nodes.items()} | {"trip": trip}


def usual_auth():
    auth = Auth()

    @auth.authenticate
    async def authenticate(authorization):
        name, tenant, roles = USERS[authorization.removeprefix("Bearer ")]
        return {"identity": name, "tenant": tenant, "permissions": roles}

    @auth.on
    async def add_owner(ctx, value):
        value.setdefault("metadata", {})["owner"] = ctx.user.identity
        return {"owner": ctx.user.identity}

    @auth.on.store
    async def scope_store(ctx, value):
        namespace = tuple(value["namespace"] or ())
        value["namespace"] = namespace if namespace[:1] == (ctx.user.identity,) else (ctx.user.identity, *namespace)

    return auth


class Things:
    """The owner's, each made when it is first named."""

    namespace, name = "inner", "passport"

    def __init__(self, site):
        self._http, self._keeper = site.clients["owner"], site.clients[site.store_keeper]

    def __getitem__(self, name):
        return getattr(self, name)

    def _post(self, path, **body):
        return self._http.post(path, json=body).raise_for_status().json()

    def _stopped(self, graph):
        thread = self._post("/threads", metadata=MARKED)["thread_id"]
        return self._post("/v1/runs", graph=graph, thread=thread, input={"log": [SECRET]}, wait=True)

    paused = cached_property(lambda self: self._stopped("paying"))
    failed = cached_property(lambda self: self._stopped("failing")["id"])
    question = cached_property(lambda self: self._stopped("asking")["questions"][0]["id"])
    effect = cached_property(lambda self: self._stopped("losing")["effects"][0]["id"])
    doubtful = cached_property(lambda self: self._stopped("repeating")["approvals"][0]["id"])
    trip = cached_property(lambda self: self._stopped("trip"))  # Its undo is stuck.
    run_to_undo = property(lambda self: self.trip["id"])
    effect_to_undo = property(lambda self: self.trip["effects"][0]["id"])
    another = property(lambda self: self._stopped("quiet")["thread"])
    thread = thread_id = property(lambda self: self.paused["thread"])
    hash = property(lambda self: self.paused["policy_hash"])
    run = property(lambda self: self.paused["id"])
    start = property(lambda self: self.run[:8])
    approval = property(lambda self: self.paused["approvals"][0]["id"])
    run_id = property(lambda self: self._http.get(f"/threads/{self.thread_id}/runs").json()[0]["run_id"])
    checkpoint_id = property(lambda self: self._http.get(f"/threads/{self.thread_id}/state").json()["checkpoint_id"])

    @cached_property
    def delayed(self):
        self._post(f"/threads/{(thread := self.another)}/runs", **PLAIN, after_seconds=3600)
        return thread

    @cached_property
    def assistant_id(self):
        return self._post("/assistants", graph_id="quiet", metadata=MARKED)["assistant_id"]

    @cached_property
    def cron_id(self):
        return self._post("/runs/crons", **PLAIN, schedule=YEARLY, metadata=MARKED)["cron_id"]

    @cached_property
    def item(self):
        for namespace in (["alice", "notes"], ["alice", SECRET]):
            item = {"namespace": namespace, "key": "first", "value": MARKED}
            self._keeper.put("/store/items", json=item).raise_for_status()
        return "first"

    def request(self, row):
        method, path = row.route.split()
        path = path.replace("{path}", "console.css")
        if "{id}" in path:
            kind, verb = path.split("/")[2].removesuffix("s"), path.split("/")[-1]
            special = {"retry": "failed", "same": "doubtful", "undo": f"{kind}_to_undo", "dismiss": "effect_to_undo"}
            kind = special.get(verb, kind)
            path = path.replace("{id}", "{run}" if kind == "trace" else f"{{{kind}}}")
        return {"method": method, "url": self._in(path), "json": self._in(row.given), "params": self._in(row.query)}

    def _in(self, value):
        if isinstance(value, dict):
            return {self._in(key): self._in(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._in(item) for item in value]
        return value.format_map(self) if isinstance(value, str) else value


@pytest.fixture(params=["keys", "auth"])
def site(request, serve, service):
    has_keys = request.param == "keys"
    server = serve(lambda: graphs(service) | ({} if has_keys else {"auth": usual_auth()}))
    tokens = {
        who: server.key(name, *roles, tenant=tenant) if has_keys else who
        for who, (name, tenant, roles) in USERS.items()
    }
    clients = {who: server.http(authorization=f"Bearer {token}") for who, token in tokens.items()}
    clients |= {"nobody": server.http(), "guesser": server.http(authorization="Bearer cfk_0_0")}
    keeper = "operator" if has_keys else "owner"
    return SimpleNamespace(server=server, clients=clients, has_keys=has_keys, store_keeper=keeper)


def send(client, row, request):
    with client.stream(**request) as reply:
        return reply.status_code, "" if reply.is_success and row.route in ENDLESS else reply.read().decode()


def shows_owners(row, text, things):
    if row.others == TOLD:  # A refusal repeats the id that it was given.
        return SECRET in text
    return text != "0" if row.route.endswith("/count") else SECRET in text or things.run in text


def only_reads(row):
    return row.route.startswith("GET") or row.route.endswith(("/search", "/count", "/namespaces"))


def owners_lists(site, requests):
    """These would show what had been added among the owner's things. A cron's `now` changes by itself."""
    replies = (send(site.clients["owner"], row, request) for row, request in requests if row.others == NOTHING)
    return [re.sub(r'"now":"[^"]+"', "", text) for _, text in replies]


def expected(row, who, has_keys):
    """Return the status, where 200 stands for any success."""
    is_keyed_colleague = has_keys and who == "colleague"
    if row.others in (PUBLIC, MOVED, SSO):
        return {PUBLIC: 200, MOVED: 307, SSO: 404}[row.others]
    if who in ("nobody", "guesser"):
        return 401
    if who == "service":
        return 403
    if row.others == UNSEEN:
        return 404
    if row.others == REFUSED or (row.others, who) == (NAMED, "colleague"):
        is_told = is_keyed_colleague or (who == "colleague" and "/v1/" in row.route and row.others == REFUSED)
        return 403 if is_told else 404
    if (row.others, who) == (OPERATORS, "colleague"):
        return 403
    return 403 if row.others == STORE and is_keyed_colleague else 200


def stored(server):
    """Every row of every table, but for the server's own heartbeat."""
    tables = {name: table for name, table in schema.metadata.tables.items() if table is not schema.workers}

    def read(tx):
        return {(name, repr(row)) for name, table in tables.items() for row in tx.all(table.select())}

    return server.write(read)


def test_every_route_has_a_row(serve_on, sqlite_db, service):
    document = serve_on(sqlite_db, lambda: graphs(service)).http().get("/openapi.json").json()
    documented = {f"{method.upper()} {path}" for path, methods in document["paths"].items() for method in methods}
    app = routes_for(ServerManifest().http)
    routes = list(iter_route_contexts(app.routes))
    served = {f"{method} {it.path_format}" for it in routes for method in it.methods or () if method != "HEAD"}

    assert documented < served == {row.route for row in ROWS}
    assert len([it for it in routes if not it.methods]) == 2  # One refuses everyone, and test_live.py has the other.


def test_others_neither_see_nor_change_what_is_the_owners(site, service):
    things = Things(site)
    requests = [(row, things.request(row)) for row in ROWS]
    before, sent, wrong = stored(site.server), service.requests(), []
    lists = owners_lists(site, requests)

    for who in ("nobody", "guesser", "stranger", "colleague", "service"):
        for row, request in requests:
            if who == "service" and row.route in (SIGNAL, COMPLETE):
                continue
            status, text = send(site.clients[who], row, request)
            wanted = expected(row, who, site.has_keys)
            leaks = shows_owners(row, text, things) if status < 300 else SECRET in text
            if (200 if status < 300 else status) != wanted or leaks:
                wrong.append((who, row.route, status, text[:300]))

    assert wrong == []
    assert before - stored(site.server) == set()
    assert owners_lists(site, requests) == lists
    assert service.requests() == sent
    its_own = (it for it in requests if it[0].route in (SIGNAL, COMPLETE))
    assert [send(site.clients["service"], *it) for it in its_own] == [(204, "")] * 2


def test_an_auditor_reads_the_ledger_and_is_refused_all_else(site, service):
    things = Things(site)
    requests = [(row, things.request(row)) for row in ROWS]
    before, sent = stored(site.server), service.requests()

    answers = [(row, send(site.clients["auditor"], row, request)[0]) for row, request in requests]

    def wanted(row):
        is_public = expected(row, "nobody", site.has_keys) != 401
        return 200 if row.route in AUDITORS else expected(row, "nobody", site.has_keys) if is_public else 403

    assert [(row.route, status) for row, status in answers if (200 if status < 300 else status) != wanted(row)] == []
    assert (before - stored(site.server), service.requests()) == (set(), sent)


def test_each_request_works_for_the_owner(site):
    shared, wrong = Things(site), []
    for row in ROWS:  # So that each list has something to show.
        shared.request(row)

    for row in sorted(ROWS, key=lambda row: not only_reads(row)):
        things = shared if only_reads(row) else Things(site)
        client = site.clients[site.store_keeper if row.others == STORE else row.by]
        status, text = send(client, row, things.request(row))
        is_list = row.others in (NOTHING, TOLD) or (row.others == STORE and only_reads(row))
        if (status >= 300 and row.others not in (MOVED, SSO)) or (is_list and not shows_owners(row, text, things)):
            wrong.append((row.route, status, text[:300]))

    assert wrong == []
