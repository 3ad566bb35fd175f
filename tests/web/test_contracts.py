"""The two documents, and the TypeScript that is made from them."""

import json
import shutil
import subprocess

import openapi_spec_validator
import pytest

from tests.cli.command import Project
from tests.support.agency import agency, sent
from tests.support.agents import agent

GRAPH = """
from counterfoil import Progress
from tests.support.agents import agent


class Approval(Progress):  # One of ours has this name too.
    {field}: int


class Größe(Progress):
    metres: float


graph = agent([])
"""
FRONT_END = """
import { Live } from "./index.js";

new Live("").subscribe("", (it) => it.action === "progress.Approval" && it.payload.value.found.toFixed());
"""
CLIENT = """
import { Live } from "./dist/index.js";

const url = process.argv[2], states = [];
const live = new Live(url, { onState: (it) => states.push(it) });
const start = (text, thread) => live.start({ input: { messages: [text] }, thread });
const refusals = [await start("x".repeat(11e6)).catch((it) => it), await start("\\ud83d").catch((it) => it)];
const { thread } = await start("Hi");
const remove = ({ action }) => action === "run_ended" && fetch(`${url}/threads/${thread}`, { method: "DELETE" });
refusals.push(await new Promise((onRefused) => live.subscribe(thread, remove, { onRefused })));
live.close();
console.log(JSON.stringify([refusals.map((it) => it.status), states]));
"""
TRIP = """
import { Live, connect } from "./dist/index.js";

const [url, key, bankKey] = process.argv.slice(2);
let isCut = false;
class LosesOneReply extends WebSocket {
  set onmessage(handle) {
    super.onmessage = handle && ((it) => (isCut || !it.data.includes('"done"') ? handle(it) : this.cut()));
  }
  cut() {
    isCut = true;
    this.close();
  }
}
const live = new Live(url, { token: key }), api = connect(url, key);
const bank = new Live(url, { token: bankKey, WebSocket: LosesOneReply });
const seen = [];
let wake = () => {};
async function until(action, change) {
  for (;;) {
    const found = seen.find((it) => it.action === action && (it.payload.change ?? it.payload.status) === change);
    if (found) return found.payload;
    await new Promise((resolve) => (wake = resolve));
  }
}

const run = await live.start({ input: { steps: ["book", "passport", "charge", "sleep"], trip: "stuck" } });
live.subscribe(run.thread, (it) => (seen.push(it), wake()));
await bank.signal(run.thread, "passport", { number: "X1" });
await live.approve((await until("approval", "requested")).approval.id, "Less", { arguments: { cents: 9000 } });
await bank.complete({ reference: (await until("effect", "accepted")).reference, outcome: "applied", result: 7 });
await until("wait", "started");
await live.cancel(run.run_id, { undo: true });
await until("run_ended", "failed");
const [stuck] = (await api.data(api.GET("/v1/waits", { params: { query: { kind: "stuck_undo" } } }))).items;
await live.dismiss(stuck.id, "Later");
const plan = await api.data(api.GET("/v1/effects/{id}/undo", { params: { path: { id: stuck.id } } }));
const refusals = [await bank.undoRun(run.run_id).catch((it) => it.status)];
refusals.push(await live.undoRun(run.run_id, { plan: "stale" }).catch((it) => it.status));
await live.undoEffect(stuck.id, { plan: plan.id });
await until("effect", "undone");
[live, bank].forEach((it) => it.close());
console.log(JSON.stringify([isCut, seen.filter((it) => it.payload.change === "received").length, refusals]));
"""


@pytest.fixture
def project(tmp_path, node_modules):
    return with_client(tmp_path, node_modules)


@pytest.fixture(scope="module")
def built(tmp_path_factory, node_modules):
    project = with_client(tmp_path_factory.mktemp("built"), node_modules)
    node(project, "../node_modules/typescript/bin/tsc", "--noCheck", "--declaration", "false")
    return project


def with_client(tmp_path, node_modules):
    project = Project(tmp_path)
    project.configure()
    project.write("graph.py", GRAPH.format(field="found"))
    shutil.copytree(
        node_modules.parent / "clients/typescript", tmp_path / "web", ignore=lambda *_: ["dist", "contracts"]
    )
    (tmp_path / "node_modules").symlink_to(node_modules)
    return project


def node(project, *arguments):
    return subprocess.run(["node", *arguments], cwd=project.root / "web", capture_output=True, text=True, timeout=120)


def test_both_documents_are_valid_and_a_renamed_field_breaks_the_build(project):
    def build():
        project("contracts", "export", "web/contracts").exits(0)
        assert node(project, "generate.js", "contracts", "src/generated").stderr == ""
        return node(project, "../node_modules/typescript/bin/tsc", "--noEmit").stdout

    project.write("web/src/front.ts", FRONT_END)
    assert build() == ""
    openapi_spec_validator.validate(json.loads((project.root / "web/contracts/openapi.json").read_text()))
    checked = node(project, "test/validate.js", "contracts/asyncapi.json")
    assert (checked.returncode, checked.stderr) == (0, "")

    project.write("graph.py", GRAPH.format(field="matches"))

    assert project("contracts", "export", "web/contracts", "--check", "--json").json(1)["stale"] == ["asyncapi.json"]
    assert "Property 'found' does not exist" in build()


def test_the_client_is_told_of_what_can_never_be_sent_and_of_a_deleted_thread(built, serve_on, sqlite_db):
    server = serve_on(sqlite_db, lambda: agent([]))
    built.write("web/client.js", CLIENT)

    ran = node(built, "--experimental-websocket", "client.js", server.url)

    assert ran.stdout.strip() == '[[413,422,404],["open","closed"]]', ran.stderr


def test_the_client_takes_a_trip_through_and_a_signal_whose_reply_is_lost_counts_once(
    built, serve_on, sqlite_db, service
):
    server = serve_on(sqlite_db, lambda: agency(service))
    built.write("web/trip.js", TRIP)
    keys = server.key("olga", "operator"), server.key("bank", "service")

    ran = node(built, "--experimental-websocket", "trip.js", server.url, *keys)

    assert ran.stdout.strip() == "[true,1,[403,409]]", ran.stderr
    assert (sent(service), service.received("charge")[0]["cents"]) == (["book", "charge", "unbook"], 9000)
