import getpass
import json
import signal

import pytest

TERMINAL = {"TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1", "TERM": "xterm", "COLUMNS": "120"}


def test_a_run_waits_and_is_approved_by_a_prefix(on_each_db):
    cli = on_each_db
    run = cli.start(pay="ada")
    [approval] = cli("approvals", "--json").json()
    assert run["approvals"] == [approval]
    assert (approval["arguments"], cli.sent()) == ({"to": "ada"}, [])

    done = cli("approve", approval["id"][:6].upper(), "--reason", "Checked", "--json").json()
    assert (done["status"], done["output"]["receipt"], cli.sent()) == ("succeeded", 7, ["ada"])
    cli("approve", approval["id"]).refuses(5, "already approved")
    assert cli("approvals").exits(0).out == "No pending approvals.\n"
    [used] = cli("approvals", "--status", "all", "--json").json()
    assert (used["decided_by"], used["reason"]) == (getpass.getuser(), "Checked")

    timeline = cli("show", run["id"][:8]).exits(0).out
    kinds = ["run.accepted", "approval.requested", "approval.approved", "effect.committed", "run.succeeded"]
    assert sorted(kinds, key=timeline.index) == kinds
    assert 'pay {"to": "ada"}' in cli("effects", "--thread", run["thread"][:8]).exits(0).out


def test_the_fields_of_the_json_are_a_promise(project):
    run = project.start("--thread", "t", pay="ada")
    common = {"id", "run_id", "thread", "node", "created_at"}
    assert run.keys() == {
        *("id", "thread", "graph", "tenant", "status", "requester", "request_id", "error", "output", "trace_id"),
        *("approvals", "questions", "waits", "effects", "usage", "models", "policy_hash", "created_at", "updated_at"),
        *("undoes", "request", "parent", "attempts", "undo_on", "limited"),
    }
    assert run["approvals"][0].keys() - common == {
        *("status", "effect", "arguments", "role", "requester", "why", "already_sent", "replaces", "effect_id"),
        *("expires_at", "decided_by", "decided_at", "reason"),
        *("roles", "approvers", "approved_by", "self_approval", "policy_hash", "doubtful", "same_as", "rest_of_node"),
        *("summary", "editable", "asked", "decisions", "outcome"),
    }
    assert run["effects"][0].keys() - common == {
        *("status", "name", "arguments", "result", "error", "key", "idempotency_key", "attempts", "amount"),
        *("approved_by", "policy_hash", "updated_at", "summary", "asked", "reference", "undoes", "undone_by"),
        "approved_via",
    }
    assert run["waits"][0].keys() - common == {"kind", "name", "until"}
    assert run["usage"].keys() == {
        *("model_calls", "tool_calls", "input_tokens", "output_tokens", "steps", "cost", "active_time")
    }
    shown = project("show", run["id"], "--json").json()
    assert shown.keys() ^ run.keys() == {"events", "output"}
    assert shown["events"][0].keys() == {"seq", "kind", "data", "run_id", "at"}
    [checkpoint] = project("history", "t", "--limit", "1", "--json").json()
    assert checkpoint.keys() == {"id", "parent_id", "step", "next", "values", "created_at"}


def test_a_rejection_reaches_the_graph(project):
    [approval] = project.start(pay="ada")["approvals"]
    assert "Not ours" in project("reject", approval["id"], "--reason", "Not ours").exits(0).out
    assert project.sent() == []


@pytest.mark.parametrize(("given", "answer"), [(["false"], False), (["--text", "false"], "false"), (["-"], {"a": 1})])
def test_answering(project, given, answer):
    [question] = project.start(ask="Sure?")["questions"]
    project("answer", question["id"], "no").refuses(2, "For plain text, use --text")
    assert f"counterfoil answer {question['id'][:8]}" in project("show", question["run_id"]).out
    done = project("answer", question["id"][:8], *given, "--json", stdin=b'{"a": 1}').json()
    assert done["output"]["answer"] == answer


@pytest.mark.parametrize(
    ("outcome", "receipt", "sends"),
    [(["applied", "--result", "9"], 9, 1), (["never-applied"], 7, 2), (["declined", "--reason", "No"], "No", 1)],
)
def test_resolving(project, outcome, receipt, sends):
    assert "counterfoil resolve" in project("run", "--input", '{"pay": "friend"}', TROUBLE="timeout").exits(3).out
    [effect] = project("effects", "--status", "unknown", "--json").json()
    project("resolve", effect["id"], "applied", "--result", '"nine"').refuses(2, "declared type")
    done = project("resolve", effect["id"][:8], *outcome, "--json").json()
    assert (done["output"]["receipt"], len(project.sent())) == (receipt, sends)


def test_a_killed_command_is_recovered_without_sending_again(project):
    project("run", "--input", '{"pay": "friend"}', "--tenant", "acme", TROUBLE="kill").exits(-signal.SIGKILL)
    assert "never-applied --attempt 1 --tenant acme" in project("recover").exits(0).out
    [run] = project("runs", "--tenant", "acme", "--json").json()
    assert (run["status"], run["effects"][0]["status"], project.sent()) == ("waiting", "unknown", ["friend"])


def test_a_failed_run_is_reported_without_a_traceback_and_retried(project):
    failed = project("run", "--input", "{}", TROUBLE="raise").exits(1)
    assert "failed: ValueError: the node broke\\u001b[2J" in failed.err
    assert "\x1b" not in failed.out + failed.err
    [run] = project("runs", "--status", "failed", "--json").json()
    assert (run["error"]["node"], "Error (graph_error) in ask:" in failed.out) == ("ask", True)
    assert "graph.py" in run["error"]["traceback"]
    assert project("retry", run["id"][:8], "--json").json()["status"] == "succeeded"


@pytest.mark.parametrize("trouble", ["ctrl-c", "ctrl-c in a thread"])
def test_ctrl_c_hands_the_run_back(project, trouble):
    assert "counterfoil recover" in project("run", "--input", '{"pay": "friend"}', TROUBLE=trouble).exits(130).err
    assert [run["status"] for run in project("runs", "--json").json()] == ["queued"]
    assert [run["status"] for run in project("recover", "--json").json()] == ["succeeded"]
    assert project.sent() == ["friend"]


@pytest.mark.parametrize(("trouble", "status"), [("ctrl-c in a send", "committed"), ("ctrl-c twice", "unknown")])
def test_ctrl_c_waits_for_a_send_unless_it_is_repeated(project, trouble, status):
    project("run", "--input", '{"pay": "friend"}', TROUBLE=trouble, **TERMINAL).exits(130)
    [run] = project("recover", "--json").json()
    assert (run["effects"][0]["status"], project.sent()) == (status, ["friend"])


def test_advice_does_not_repeat_a_password(project, postgres_db):
    said = project("run", "--input", '{"pay": "ada"}', "--db", postgres_db.replace("test@", "test:hunter2@")).exits(3)
    assert "--db URL" in said.out
    assert "hunter2" not in said.out + said.err


def test_a_decision_made_without_the_graph_leaves_the_run_queued(project, empty, db):
    [approval] = project.start("--db", db, pay="ada")["approvals"]
    said = empty("approve", approval["id"], "--db", db).exits(3).out
    assert "The run is queued" in said
    assert "counterfoil recover --db" in said
    assert project.sent() == []
    assert [run["status"] for run in project("recover", "--db", db, "--json").json()] == ["succeeded"]
    assert project.sent() == ["ada"]


def test_reading_and_cancelling_do_not_import_the_project(project):
    run = project.start(pay="ada")
    project.write("graph.py", "raise ImportError('broken')")
    for arguments in (["runs"], ["approvals"], ["effects"], ["show", run["id"]]):
        assert run["id"][:8] in project(*arguments).exits(0).out
    project("approve", run["approvals"][0]["id"]).refuses(2, "graph.py, line 1: ImportError: broken")
    assert project("approvals", "--json").json() == run["approvals"]
    assert project("cancel", run["id"][:8], "--json").json()["status"] == "cancelled"


def test_history_and_fork(on_each_db):
    cli = on_each_db
    cli.start("--thread", "ticket-12", code=0, pay="friend")
    cli("history", "ticket-1").refuses(4, "no thread 'ticket-1'")
    last, before_act, *older = cli("history", "ticket-12", "--json").json()
    assert cli("history", "ticket-12", "--before", before_act["id"], "--json").json() == older
    assert last["id"] in cli("history", "ticket-12").out
    cli("fork", "ticket-12", last["id"][:4]).refuses(2, "more than one checkpoint")

    assert cli("fork", "ticket-12", before_act["id"][:23], "--json").json()["output"]["receipt"] == 7
    forked = cli("fork", "ticket-12", before_act["id"], "--update", '{"pay": "bo"}', "--as-node", "ask", "--json")
    assert forked.json(3)["parent"]["checkpoint"] == before_act["id"]
    assert forked.json(3)["approvals"][0]["arguments"] == {"to": "bo"}
    assert cli.sent() == ["friend"]


def test_threads_and_request_ids(project):
    first = project.start("--request-id", "r1", pay="ada")
    assert project.start("--request-id", "r1", pay="ada")["id"] == first["id"]
    project("run", "--input", "{}", "--thread", first["thread"]).refuses(5, "--supersede")
    project.start("--thread", first["thread"], "--supersede", pay="bo")
    assert [run["status"] for run in project("runs", "--json").json()] == ["waiting", "cancelled"]
    assert "Raise --limit" in project("runs", "--limit", "1").err


def test_context_and_configurable_reach_the_graph(project):
    run = project.start("--context", '{"shop": 1}', "--configurable", '{"tone": "dry"}', code=0)
    assert run["output"]["seen"][:2] == [{"shop": 1}, "dry"]


def test_tenants_are_apart(project):
    [approval] = project.start("--tenant", "acme", pay="ada")["approvals"]
    assert project("runs", "--json").json() == []
    project("approve", approval["id"]).refuses(4, "no approval")
    project("approve", approval["id"], "--tenant", "acme").exits(0)


def test_arguments_are_shown_whole_and_nothing_in_them_can_hide(project):
    hidden = "\x1b\r\x7f\x9b\u202e\u2066\u200b\u2028\u3164\ufe0f\u00a0\U000e0041"
    to = f"[conceal]Zoë[/conceal] [/oops] :smile: \\n\n{hidden} " + "long " * 150
    run = project.start(pay=to)
    shown = project("approvals", COLUMNS="40").exits(0).out
    [line] = [line for line in shown.split("\n") if line.startswith("    to = ")]
    assert json.loads(line.removeprefix("    to = ")) == to
    assert "[conceal]Zoë[/conceal] [/oops] :smile:" in line
    for arguments in (["approvals"], ["approvals", "--json"], ["effects"], ["history", run["thread"]]):
        assert set(hidden).isdisjoint(project(*arguments).exits(0).out)


def test_a_terminal_gets_progress(project):
    done = project("run", "--input", '{"pay": "friend"}', "--json", TROUBLE="slow", **TERMINAL)
    assert done.json()["status"] == "succeeded"
    assert "effect.started" in done.err


def test_graph_is_drawn_without_a_database(project):
    before = project.files()
    assert "ask --> act" in project("graph").exits(0).out
    assert project("graph", "--json").json().keys() == {"graph", "mermaid"}
    assert project.files() == before
