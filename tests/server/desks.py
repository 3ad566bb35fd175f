"""One server for all the tests of a module. Each test has a tenant of its own there, and so its own ledger."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property, partial

import httpx
import pytest

from counterfoil import current
from tests.support.server import HELLO, Server, refusal
from tests.support.service import Service


class _OfTheTenant(Service):
    """The stand-in service as a run sees it, with a log for each tenant."""

    def __init__(self, port):
        self.port = port

    @property
    def account(self):
        return current().principal.tenant


class Chat:
    """A thread, as one client drives it."""

    def __init__(self, sdk, graph="agent", id=None):
        self.sdk, self.graph, self.id = sdk, graph, id or sdk.threads.create()["thread_id"]

    def by(self, sdk):
        return Chat(sdk, self.graph, self.id)

    def run(self, input=None, **options):
        return self.sdk.runs.wait(self.id, self.graph, input=input, **options)

    def start(self, input=None, **options):
        """Returns the id of the run."""
        return self.sdk.runs.create(self.id, self.graph, input=input, **options)["run_id"]

    def join(self, run_id):
        return self.sdk.runs.join(self.id, run_id)

    def pause(self, input=HELLO, **options):
        return self.run(input, **options)["__interrupt__"]

    def resume(self, value, **options):
        return self.run(command={"resume": value}, **options)

    def refused(self, value, **options):
        return refusal(self.resume, value, **options)

    def edit(self, values, **options):
        return self.sdk.threads.update_state(self.id, values, **options)

    def state(self, **options):
        return self.sdk.threads.get_state(self.id, **options)

    def history(self, **options):
        return self.sdk.threads.get_history(self.id, **{"limit": 100, **options})

    def before(self, node):
        """The first checkpoint at which that node was next."""
        return next(state["checkpoint"] for state in reversed(self.history()) if node in state["next"])

    def runs(self):
        """The status of each, oldest first."""
        return [run["status"] for run in reversed(self.sdk.runs.list(self.id, limit=100))]

    def copy(self):
        return Chat(self.sdk, self.graph, self.sdk.threads.copy(self.id)["thread_id"])

    @property
    def head(self):
        return self.state()["checkpoint"]

    @property
    def interrupts(self):
        return self.state()["interrupts"]

    @property
    def status(self):
        return self.sdk.threads.get(self.id)["status"]


class Desk:
    """A tenant, whose usual caller is alice."""

    def __init__(self, server, service):
        self.server, self.tenant = server, service.account

    @cached_property
    def key(self):
        return self.server.key("alice", tenant=self.tenant)

    @cached_property
    def sdk(self):
        return self.server.sdk(self.key)

    def user(self, name, *roles, tenant=None):
        return self.server.sdk(self.server.key(name, *roles, tenant=tenant or self.tenant))

    def chat(self, graph):
        return Chat(self.sdk, graph)

    def listed(self, kind, *fields):
        """Oldest first, from `/v1`."""
        return [tuple(item[name] for name in fields) for item in reversed(self.sdk.http.get(f"/v1/{kind}")["items"])]


on_both_databases = pytest.mark.parametrize("shared", ["sqlite", "postgres"], indirect=True)


def desks(build, policy=None):
    """The fixtures `shared` and `desk`. `build` takes the stand-in service and returns graphs by name.

    `policy` is the YAML of the one that the server follows.
    """

    @pytest.fixture(scope="module")
    def shared(request, tmp_path_factory, service_port):
        folder = tmp_path_factory.mktemp("shared")
        with ExitStack() as stack:
            db = f"sqlite:///{folder}/test.db"
            if getattr(request, "param", None) == "postgres":
                postgres = request.getfixturevalue("postgres")
                stack.callback(postgres.drop, name := postgres.create(postgres.template))
                db = postgres.url(name)
            if policy:
                (folder / "policy.yaml").write_text(f"policies: {{main: {policy}}}")
            manifest = policy and {"counterfoil": {"policy": str(folder / "policy.yaml")}}
            graphs = partial(build, _OfTheTenant(service_port))
            yield stack.enter_context(Server(folder / "project", db, graphs, manifest=manifest))

    @pytest.fixture
    def desk(shared, service):
        before = len(shared.log)
        yield Desk(shared, service)
        print(shared.log[before:])  # Shown if the test has failed.

    return shared, desk


def new_id():
    return str(uuid.uuid4())


def action(interrupt):
    return interrupt["value"]["action_requests"][0]


def by_cents(interrupts):
    return {action(it)["args"]["cents"]: it["id"] for it in interrupts}


def paid(service):
    return [request["cents"] for request in service.received("refund")]


def outcome(problem):
    return problem["status"], problem["code"]


def race(*calls):
    """Each call's result, or the problem that it was answered with."""

    def attempt(call):
        try:
            return call()
        except httpx.HTTPStatusError as error:
            return error.response.json()

    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(attempt, calls))
