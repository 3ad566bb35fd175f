"""Reading a policy: its hash, the files that people save, and the slips that must not pass."""

import copy
import hashlib
import json
import logging
import pickle

import pytest

from counterfoil import App, InvalidInput, Policy
from counterfoil.policy.source import PolicyFile

STRICT = """\
mode: strict
policies:
  strict:
    max_retries: 3
    prompt: {min_length: 50, required_keywords: [pydantic, validation, contract], forbid_markdown: true,
             require_style_tag: true, size_px_min: 512, size_px_max: 1536}
    image_output: {allowed_mime: [image/png], max_bytes: 2000000}
    db: {serialize_mode: json, schema_version: 1}
  lenient:
    max_retries: 1
"""
REORDERED = """\
# Reviewed in März.
shared: {db: &db {schema_version: 1, serialize_mode: json}, side: 512}
policies:
  strict:
    db: *db
    image_output:
      max_bytes: 2_000_000  # 2 MB
      allowed_mime:
        - "image/png"
    prompt: {size_px_max: 1536, size_px_min: "${shared.side}", require_style_tag: yes, forbid_markdown: True,
             required_keywords: [pydantic, validation, contract], min_length: 50}
    max_retries: 3"""


@pytest.fixture
def load(tmp_path):
    def load(content, mode=None):
        (tmp_path / "policy.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return Policy.load(tmp_path / "policy.yaml", mode)

    return load


@pytest.mark.parametrize(
    "content",
    [
        STRICT,
        REORDERED,
        STRICT.replace("\n", "\r\n"),
        STRICT.replace("\n", "\r"),
        f"---\n{STRICT}...\n",
        REORDERED.encode("utf-8-sig"),
        REORDERED.replace("\n", "\r\n").encode("utf-16"),
    ],
    ids=["plain", "reordered", "crlf", "cr", "marked", "bom", "utf-16"],
)
def test_the_hash_is_of_the_meaning_and_not_of_the_file(load, content):
    policy = load(content)

    assert (policy.hash[:16], policy.mode) == ("64a35d3ba43027ae", "strict")


def test_the_hash_is_of_utf8_and_follows_every_value():
    assert Policy({"b": "é", "a": [1.5]}).hash == hashlib.sha256('{"a":[1.5],"b":"é"}'.encode()).hexdigest()
    assert len({Policy({"a": value}).hash for value in (1, "1", True, [1], {"1": 1}, None)}) == 6


def test_a_mode_can_be_chosen_and_only_that_one_is_resolved(load, monkeypatch):
    text = """
    mode: ${oc.env:DESK_MODE,a}
    policies:
      a: {label: "${mode}", budget: {model_calls: "${oc.env:DESK_CALLS}", active_time: "${oc.env:DESK_CALLS}"}}
      b: {label: "${mode}", copied: "${policies.b.label}"}
    """
    assert load(text, "b") == {"label": "b", "copied": "b"}
    with pytest.raises(InvalidInput, match=r"policies\.a\.budget\.model_calls.*DESK_CALLS"):
        load(text)
    monkeypatch.setenv("DESK_CALLS", "7")
    assert load(text)._ours.budget.model_calls == 7
    monkeypatch.setenv("DESK_MODE", "b")
    assert load(text).mode == "b"


def test_it_reads_as_a_dict_or_by_attribute_and_cannot_be_changed(load):
    policy = load(STRICT)

    assert policy.prompt.required_keywords == policy["prompt"]["required_keywords"]
    assert json.loads(json.dumps(policy.image_output)) == {"allowed_mime": ["image/png"], "max_bytes": 2000000}
    assert copy.deepcopy(policy).hash == pickle.loads(pickle.dumps(policy)).hash == policy.hash
    with pytest.raises(AttributeError, match="no 'promt' here"):
        _ = policy.promt
    for change in (
        lambda: policy.update(max_retries=9),
        lambda: policy.prompt.__setitem__("min_length", 0),
        lambda: policy.prompt.required_keywords.append("more"),
        lambda: setattr(policy, "hash", "0"),
    ):
        with pytest.raises(TypeError, match="cannot be changed"):
            change()


@pytest.mark.parametrize(
    ("mode", "message"),
    [
        ("{budgte: {model_calls: 3}}", "Did you mean 'budget' by 'budgte'"),
        ("{Budget: {}}", "Did you mean 'budget'"),
        ("{effect: {}}", "Did you mean 'effects'"),
        ("{approval: {}}", "Did you mean 'approvals'"),
        ("{max-retries: 1}", "Did you mean 'max_retries'"),
        ("{budget: null, model_calls: 3}", "indent it under 'budget'"),
        ("{budget: {model_cals: 3}}", "budget: There is no key 'model_cals'. Did you mean 'model_calls'"),
        ("{budget: {tenant_per_day: {costs: 3}}}", "budget.tenant_per_day: .* Did you mean 'cost'"),
        ("{budget: {model_calls: -1, cost: lots}}", "budget.model_calls: .* budget.cost: "),
        ("{budget: {model_calls: yes}}", "must be a number, not true"),
        ("{budget: {cost: .inf}}", "the number inf"),
        ("{budget: {active_time: soon}}", "budget.active_time: It must be a positive duration"),
        ("{budget: 3}", "budget: It must be a mapping"),
        ("{approvals: {aprovers: 2}}", "Did you mean 'approvers'"),
        ("{effects: {refund: {denny: true}}}", "effects.refund: .* Did you mean 'deny'"),
        ("{effects: {refund: [{deny: true}, {approvers: 0}]}}", r"effects.refund\[1\].approvers"),
        ("{effects: {refund: {when: 'cents >', deny: true}}}", "effects.refund.when: It is not valid CEL"),
        ("{effects: {refund: {when: 'cents > 1'}}}", "A rule needs one of"),
        ("{effects: {refund: null}}", "A rule needs one of"),
        ("{effects: [{deny: true}]}", "map each effect's name"),
        ("{max_retries: 1000}", "max_retries: .* 20"),
        ("{countries: {no: 1}}", "A key in countries was read as false. Put it in quotes"),
        ("{a: '???'}", "policies.x.a: Missing mandatory value"),
        ("{a: '${.b}', b: '${.a}'}", "Recursive"),
        ("{a: 1, a: 2}", "duplicate key a"),
        ("{a: !!python/object/apply:os.getcwd []}", "not valid YAML at line 1"),
        ("null", "needs a mapping for the mode 'x'"),
        pytest.param("{a: " + "[" * 70 + "]" * 70 + "}", "nested more than 64", id="deep"),
        pytest.param("{a: " + "[" * 600 + "]" * 600 + "}", "nested more than 64", id="deeper"),
    ],
)
def test_a_slip_is_refused_by_name(load, mode, message):
    with pytest.raises(InvalidInput, match=message) as refused:
        load(f"policies: {{x: {mode}}}")

    assert refused.value.code == "bad_policy"
    assert "policy.yaml" in refused.value.message


def test_sections_that_merely_resemble_ours_are_the_users():
    names = ("efforts", "appraisals", "budgeting_hints", "retries", "max_results", "defects_found", "steps")

    assert list(Policy(dict.fromkeys(names, 1))) == sorted(names)


ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
REFERENCE_BOMB = "a0: [x]\n" + "".join(f"a{n + 1}: ['${{a{n}}}', '${{a{n}}}']\n" for n in range(40))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "needs `policies`"),
        ("3", "must hold a mapping"),
        ("[a]", "needs `policies`"),
        ("budget: {model_calls: 3}", "needs `policies`"),
        ("budget: {model_calls: 3}\npolicies: {a: {}}", "`budget` outside any mode"),
        ("policies: {a: {}, b: {}}", "needs a `mode`"),
        ("mode: stirct\npolicies: {strict: {}}", "no mode 'stirct'. Did you mean 'strict'"),
        ("policies:\n\ta: {}", "line 2.*not tabs"),
        ("policies: {a: {}}\n---\npolicies: {b: {}}", "line 2"),
        ("# März\npolicies: {a: {}}".encode("cp1252"), "not UTF-8"),
        pytest.param("policies: {a: {}}\n#" + "x" * 300_000, "larger than 256 KB", id="large"),
        pytest.param(ALIAS_BOMB + "policies: {a: {}}", "expansion exceeds", id="aliases"),
        pytest.param(REFERENCE_BOMB + "policies: {a: {b: '${a40}'}}", "20000 values", id="references"),
    ],
)
def test_a_file_that_is_no_policy_says_why(load, content, message):
    with pytest.raises(InvalidInput, match=message):
        load(content)


def test_a_section_of_ours_may_be_shared_from_the_top(load):
    assert load("budget: {steps: 3}\npolicies: {a: {budget: '${budget}'}}").budget == {"steps": 3}


@pytest.mark.parametrize(("policy", "message"), [("gone.yaml", "cannot be read"), ({"budget": {}}, r"Policy\(")])
def test_an_app_refuses_a_bad_policy_when_it_is_made(sqlite_db, policy, message):
    with pytest.raises(InvalidInput, match=message):
        App({}, sqlite_db, policy=policy)


def test_a_followed_file_keeps_its_last_good_policy_and_says_so_once(tmp_path, caplog):
    path = tmp_path / "policy.yaml"
    path.write_text("policies: {a: {n: 1}}")
    followed = PolicyFile(path)

    path.write_text("policies: {a: {n: 2}}")
    assert followed.current().n == 2
    for spoil in (lambda: path.write_text("policies: {a: {n: 3, budgte: {}}}"), path.unlink):
        spoil()
        assert [followed.current().n, followed.current().n] == [2, 2]
    path.write_text("policies: {a: {n: 4}}")

    assert followed.current().n == 4
    assert len([record for record in caplog.records if record.levelno == logging.ERROR]) == 2
