"""`policy check`, `policy show` and `policy diff`."""

import itertools
from contextlib import closing

import yaml

from counterfoil.core.run import Pinned
from counterfoil.store.db import engines
from counterfoil.store.db.database import Database
from counterfoil.store.runs import policies
from tests.cli.command import hash_of

HOSTILE = "a\x1b[2J\u202e\nb: [bold]"


def is_escaped(text):
    return "\x1b" not in text and "\u202e" not in text


def test_check_finds_every_problem_in_every_mode(empty):
    modes = {
        "good": {},
        "slip": {"budgte": {}, "max_retries": -1},
        HOSTILE: {},
        "cel": {"effects": {"a": {"when": "1 +"}}},
    }
    hashes = empty.policy(**modes)
    report = empty("policy", "check", "policy.yaml", "--json").json(2)
    assert report.keys() == {"file", "mode", "hashes", "problems", "warnings"}
    assert (report["mode"], report["hashes"]["good"], report["hashes"]["slip"]) == ("good", hashes["good"], None)
    problems = {it["mode"]: it["message"] for it in report["problems"]}
    assert "Did you mean 'budget'" in problems["slip"]
    assert "max_retries" in problems["slip"]
    assert "not valid CEL" in problems["cel"]
    assert is_escaped(empty("policy", "check", "policy.yaml").exits(2).out)
    assert "has 0 problems" in empty("policy", "check", "policy.yaml", "--mode", "good").exits(0).out
    assert "has 1 problem " in empty("policy", "check", "policy.yaml", "--mode", "slip").exits(2).out


def test_check_warns_of_undo_on_where_nothing_has_an_undo(project):
    project.policy(idle={"undo_on": ["failed"]})
    [warning] = project("policy", "check", "policy.yaml", "--json").json()["warnings"]
    assert warning["message"].startswith("undo_on: It undoes nothing")


def test_check_finds_problems_of_the_whole_file(empty):
    empty("policy", "check").refuses(2, "No policy is in force here")
    assert "cannot be read" in empty("policy", "check", "gone.yaml").exits(2).out
    empty.write("policy.yaml", "{mode: stirct, policies: {strict: {}}}")
    assert "Did you mean 'strict'" in empty("policy", "check", "policy.yaml").exits(2).out
    assert "no mode 'x', which --mode names" in empty("policy", "check", "policy.yaml", "--mode", "x").exits(2).out


def test_check_warns_of_rules_that_do_not_fit_the_project(project):
    def denying(*conditions):
        return [{"when": when, "deny": True} for when in conditions]

    sound = denying(
        'to == "args.nope" && args.to == args["to"] && principal.id == to',
        "type(to) == string && [to].all(x, x != '') && args.size() == 1",
        "has(args.cents) && cents > 1 || 'note' in args && args.note == ''",
        "principal.roles.exists(role, role == 'finance')",
    )
    project.policy(
        sound={"effects": {"p*": [*sound, {"approve": False, "role": "audit"}]}},
        names={"effects": {"pya": {"deny": True}, "mail_*": {"deny": True}}},
        conditions={"effects": {"*": denying("too == 1", "args.cents > 1", "args['x'] > 1", "principal.role == ''")}},
        idle={"effects": {"pay": [{"approve": False}, {"deny": False}]}, "budget": {"amount": 5}},
    )
    report = project("policy", "check", "policy.yaml", "--json").json()
    expected = [
        ("names", 'effects."mail_*": It matches none'),
        ("names", "Did you mean 'pay'?"),
        ("conditions", "[0].when: 'too' is not an argument of the effect 'pay' (to). Did you mean 'to'?"),
        ("conditions", "'cents' is not an argument"),
        ("conditions", "'x' is not an argument"),
        ("conditions", "A principal has no 'role'. Did you mean 'roles'?"),
        ("idle", "effects.pay[0]: `approve: false` takes nothing away"),
        ("idle", "`deny: false` takes nothing away"),
        ("idle", "budget.amount: It limits nothing"),
    ]
    for warning, (mode, words) in zip(report["warnings"], expected, strict=True):
        assert warning["mode"] == mode
        assert words in warning["message"]

    project.write("graph.py", "print('noise'); def (")
    [warning] = project("policy", "check", "policy.yaml", "--mode", "names", "--json").json()["warnings"]
    assert "not compared with the project's effects" in warning["message"]


def test_show_resolves_a_file(empty):
    empty.write("abcd", "policies: {only: {limit: '${oc.env:LIMIT}', name: '${mode}'}}")
    policy = {"limit": "5", "name": "only"}
    assert empty("policy", "show", "abcd", "--json", LIMIT="5").json() == {
        "hash": hash_of(policy),
        "mode": "only",
        "file": str(empty.root / "abcd"),
        "policy": policy,
    }
    odd = {HOSTILE: HOSTILE, "no": [{"a": 1, "b": {}}, [[1], "5"]], "é": [None, True]}
    hash = empty.policy(a={}, b=odd)["b"]
    shown = empty("policy", "show", "policy.yaml", "--mode", "b").exits(0).out
    assert (is_escaped(shown), hash in shown, yaml.safe_load(shown)) == (True, True, odd)


def test_show_and_diff_find_a_stored_policy(on_each_db, db):
    cli = on_each_db
    cli.configure(counterfoil={"policy": "./policy.yaml"})
    hash = cli.policy(old={"max_retries": 1})["old"]
    cli.start(code=0)
    cli.policy(new={"max_retries": 2})
    shown = cli("policy", "show", hash[:4], "--json").json()
    assert shown == {"hash": hash, "mode": "old", "file": None, "policy": {"max_retries": 1}}
    assert "~ max_retries: 1 -> 2\n1 difference." in cli("policy", "diff", hash, "--mode", "new").exits(0).out
    cli("policy", "show", hash[:4], "--tenant", "other").refuses(4, "no policy")
    cli("policy", "show", hash, "--mode", "new").refuses(2, "A hash names one mode already")

    twin = next(it for it in ({"n": n} for n in itertools.count()) if hash_of(it)[:4] == hash[:4])
    with closing(Database(engines.parse(db), 10)) as database:
        database.write(lambda tx: policies.keep(tx, "default", Pinned(hash_of(twin), None, "{}")))
    cli("policy", "show", hash[:4]).refuses(2, "fits more than one policy")
    assert cli("policy", "show", hash[:4], "--tenant", "other").code == 4


def test_diff(empty):
    first, second, new = {"deny": True}, {"approve": True, "when": "a > 1"}, {"role": "x"}
    empty.policy(
        a={"effects": {"pay_*": [first, second]}, "own": {"flag": 1, "gone": None, "words": ["x", "y"]}},
        b={
            "effects": {"pay_*": [new, first, {**second, "when": "a > 2"}]},
            "own": {"flag": True, "words": ["y"], HOSTILE: 0},
        },
    )
    modes = "--mode", "a", "--mode", "b"
    changes = empty("policy", "diff", "policy.yaml", *modes, "--json").json()["changes"]
    assert [tuple(it.values()) for it in changes] == [
        ('effects."pay_*"[0]', "added", None, new),
        ('effects."pay_*"[2].when', "changed", "a > 1", "a > 2"),
        (r'own."a\u001b[2J\u202e\nb: [bold]"', "added", None, 0),
        ("own.flag", "changed", 1, True),
        ("own.gone", "removed", None, None),
        ("own.words[0]", "removed", "x", None),
    ]
    assert is_escaped(empty("policy", "diff", *modes, COUNTERFOIL_POLICY="policy.yaml").exits(0).out)
    empty.write("one.yaml", "policies: {a: {x: 1, y: 2}}")
    empty.write("two.yaml", "# A comment\r\npolicies: {b: {y: 2, x: 1}}")
    assert empty("policy", "diff", "one.yaml", "two.yaml").exits(0).out.endswith("They are the same.\n")
    empty("policy", "diff", "--mode", "a").refuses(2, "Say which two")
