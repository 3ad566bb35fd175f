"""`--policy` and `--mode`, and what the other commands show of a policy."""

import json
import re
import subprocess
import sys
from functools import partial

from tests.cli.command import environment, hash_of, suggested
from tests.support.agents import agent, call
from tests.support.effects import make_refund
from tests.support.service import eventually

NO_PAYING = {"effects": {"pay": {"deny": True, "reason": "Closed today."}}}
TWO_PEOPLE = {"effects": {"*": {"approvers": 2, "role": "audit"}}}


def test_an_option_wins_over_a_variable_and_that_over_the_project(project):
    def three(file):
        return project.policy(file, **{mode: {"name": f"{file} {mode}"} for mode in "abc"})

    def pinned(*options, **env):
        return project("run", "--input", "{}", "--json", *options, cwd="sub", **env).json()["policy_hash"]

    ours, beside, below = three("policy.yaml"), three("other.yaml"), three("sub/other.yaml")
    project.configure(counterfoil={"policy": "./policy.yaml", "mode": "b"})
    assert pinned() == ours["b"]
    assert pinned(COUNTERFOIL_POLICY="other.yaml", COUNTERFOIL_MODE="c") == below["c"]
    assert (
        pinned("--policy", "../other.yaml", "--mode", "a", COUNTERFOIL_POLICY="x", COUNTERFOIL_MODE="c") == beside["a"]
    )
    project.write(".env", "COUNTERFOIL_POLICY=other.yaml")
    assert pinned() == beside["b"]


def test_options_that_would_be_passed_over_are_refused(project):
    run = partial(project, "run", "Hello")
    run("--mode", "strict").refuses(2, "--mode names the mode 'strict', but there is no policy")
    project("recover", COUNTERFOIL_MODE="strict").refuses(2, "$COUNTERFOIL_MODE names the mode")
    project("serve", "--port", "0", "--mode", "strict").refuses(2, "there is no policy")
    run("--policy", "").refuses(2, "path is empty")
    run("--policy", "gone.yaml").refuses(2, "gone.yaml cannot be read")
    project.policy(strict={})
    run("--policy", "policy.yaml", COUNTERFOIL_MODE="stirct").refuses(2, "$COUNTERFOIL_MODE names. Did you mean")
    assert not (project.root / "counterfoil.db").exists()


def test_a_suggested_command_keeps_the_policy_and_so_its_off_switch(project):
    project.policy("my policy.yaml", open={}, ours={})
    waiting = project("run", "--input", '{"pay": "ada"}', "--policy", "my policy.yaml", "--mode", "ours").exits(3)
    project.policy("my policy.yaml", open={}, ours=NO_PAYING)
    assert "Closed today." in project(*suggested(waiting, "approve")).exits(0).out
    assert project.sent() == []


def test_a_broken_policy_stops_only_what_would_drive_a_run(project):
    project.policy(only={})
    project.configure(counterfoil={"policy": "./policy.yaml"})
    run = project.start("--thread", "t", pay="ada")
    project.write("policy.yaml", "policies: [")
    project("approve", run["approvals"][0]["id"]).refuses(2, "not valid YAML")
    for words in ("runs", "approvals", "effects", "graph", "history t", f"show {run['id']}"):
        project(*words.split()).exits(0)
    assert project("cancel", run["id"], "--json").json()["status"] == "cancelled"
    assert project.sent() == []


def test_two_approvers(project):
    short = project.policy(only=TWO_PEOPLE)["only"][:12]
    project.env |= {"COUNTERFOIL_POLICY": "policy.yaml", "LOGNAME": "ada"}
    waiting = project("run", "--input", '{"pay": "friend"}').exits(3)
    for words in (f"policy {short}", "Needs the roles finance and audit.", "0 of 2 approvals", "other than ada."):
        assert words in waiting.out
    approve = suggested(waiting, "approve")
    project(*approve).refuses(5, "own request")
    signed = project(*approve, LOGNAME="bob").exits(3).out
    assert "It has 1 of 2 approvals, from bob.\n  It needs someone other than ada or bob." in signed
    assert re.search(rf"{short} .*\(1 of 2 approvals\)", project("runs").out)
    assert (short in project("effects").out, project.sent()) == (True, [])
    project(*approve, LOGNAME="eve").exits(0)
    assert project.sent() == ["friend"]


def test_a_spent_budget(project):
    project.policy(fail={"budget": {"effects": 0}}, ask={"budget": {"effects": 0, "when_spent": "ask"}})
    run = partial(project, "run", "--input", '{"pay": "friend"}', "--policy", "policy.yaml")
    failed = run().exits(1).out
    assert "Error (budget_effects)" in failed
    assert "counterfoil retry" not in failed

    waiting = run("--mode", "ask").exits(3)
    assert re.search(r"raise_budget\n.*new_limit = 1\n.*To raise the limit", waiting.out, re.DOTALL)
    assert "budget approval" in project("runs").out
    project(*suggested(waiting, "approve")).exits(0)
    assert project.sent() == ["friend"]


def test_a_server_with_a_policy(serve, service, empty, project):
    hashes = empty.policy(open={}, careful=TWO_PEOPLE)
    hash = hashes["careful"]
    server = serve(
        lambda: agent([make_refund(service)], call("refund", order="A", cents=5), "Done"),
        arguments=["--policy", str(empty.root / "policy.yaml"), "--mode", "careful"],
    )
    eventually(lambda: len(server.log.splitlines()) > 2)
    assert server.log.splitlines()[2] == f"Policy: {hash[:12]}, mode careful, from {empty.root / 'policy.yaml'}."

    def remote(key, *arguments):
        return empty(*arguments, COUNTERFOIL_URL=server.url, COUNTERFOIL_API_KEY=key)

    ada, bob, operator = server.key("ada"), server.key("bob", "audit"), server.key("op", "operator")
    remote(ada, "run", "Hello", "--mode", "open").refuses(2, "--mode does not go with $COUNTERFOIL_URL")
    empty("retry", "abcd", "--url", server.url, "--policy", "policy.yaml").refuses(2, "does not go with --url")
    run = remote(ada, "run", "Hello", "--json").json(3)
    assert {it["policy_hash"] for it in (run, *run["effects"], *run["approvals"])} == {hash}
    assert "1 of 2 approvals, from bob" in remote(bob, "approve", run["approvals"][0]["id"]).exits(3).out
    for words in (f"show {run['id']}", f"show {run['id']} --json", f"policy show {hash[:6].upper()}"):
        assert remote(operator, *words.split()).exits(0) == project(*words.split(), COUNTERFOIL_DB=server.db)

    remote(ada, "policy", "show", hash[:6]).refuses(5, "role 'operator'")
    remote(server.key("op", "operator", tenant="other"), "policy", "show", hash[:6]).refuses(4, "no policy")
    remote(operator, "policy", "try", "policy.yaml").refuses(2, "works only on a database")
    [change] = remote(operator, "policy", "diff", hash, "policy.yaml", "--json").json()["changes"]
    assert (change["path"], change["change"]) == ("effects", "removed")
    empty.write(".env", f"COUNTERFOIL_API_KEY={operator}")
    empty("policy", "diff", hash, "policy.yaml", "--url", server.url).refuses(5, "Export your key")
    assert service.count() == 0


def test_reload_passes_the_options_on_and_waits_for_a_broken_policy_to_be_mended(project, empty):
    empty.write("rules.yaml", "policies: [")
    log = empty.root.parent / "log"
    options = ["--config", str(project.root), "--policy", "rules.yaml", "--mode", "b"]
    command = [sys.executable, "-m", "counterfoil", "serve", "--reload", "--port", "0", *options]
    with (
        log.open("w") as out,
        subprocess.Popen(command, cwd=empty.root, env=environment(), stdout=out, stderr=out) as parent,
    ):
        try:
            eventually(lambda: "Waiting for a change" in log.read_text(), 80)

            def is_serving():  # The change is missed if it comes before the child has quite ended.
                if "Restarting" not in log.read_text():
                    empty.policy("rules.yaml", a={}, b={"n": 1})
                return re.search(r" at (http://.*)\nDatabase: .*\nPolicy: (\w+), mode b", log.read_text())

            url, short = eventually(is_serving, 80).groups()
            assert short == hash_of({"n": 1})[:12]
            changed = empty.policy("rules.yaml", a={}, b={"n": 2})["b"]
            assert json.loads(empty("run", "--input", "{}", "--url", url, "--json").out)["policy_hash"] == changed
            assert log.read_text().count("Restarting") == 1
        finally:
            parent.terminate()
            print(log.read_text())
