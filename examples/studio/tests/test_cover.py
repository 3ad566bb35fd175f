"""The pipeline, with the model and the image API mocked at HTTP."""

import hashlib
import json
import shutil
import socket

import pytest
from mocks import GOOD, drawn, picture, proposal, stored
from studio import cover, files, images
from studio.contracts import cover_record, image_result

from counterfoil import NeverApplied, NotSent, Policy, Principal
from counterfoil.testing import Reply, crash, trajectory, ungated

TOPIC = {"topic": "cold brew"}
OPERATOR = Principal("olga", roles={"operator"})

pytestmark = pytest.mark.usefixtures("provider", "image_api")
by_both_routes = pytest.mark.parametrize("route", [cover.by_nodes, cover.by_instructor])


def attempts(app, run):
    return [it.kind for it in app.events(run.thread) if it.data.get("contract") == "cover_prompt"]


@by_both_routes
def test_the_first_prompt_fails_the_second_passes_and_one_record_is_stored(route, studio, provider, image_api):
    provider.script(proposal(GOOD.replace("editorial", "old")), proposal())
    app = studio(route())
    run = app.start(TOPIC)

    trajectory(app, run).ended("succeeded").sent_once("generate_image").sent_once("store_cover")
    assert attempts(app, run) == ["gate.invalid", "gate.passed"]
    assert "Must contain: editorial." in str(provider.requests[1]["messages"][-1])
    assert (run.usage.model_calls, run.usage.input_tokens) == (2, 20)
    assert [(it["prompt"], it["size"], it["output_format"]) for it in image_api.requests] == [(GOOD, "512x512", "png")]
    assert image_api.keys == ["Bearer image-key"]

    record_file, image_file = stored()
    record, policy = json.loads(record_file.read_bytes()), Policy.load(files.PROJECT / "policy.yaml")
    assert (files.output() / record["file"], image_file.read_bytes()) == (image_file, picture())
    assert record["prompt_hash"] == hashlib.sha256(GOOD.encode()).hexdigest()
    assert (record["run_id"], record["policy_hash"], record["schema_version"]) == (run.id, policy.hash, 1)
    assert record["schema_hash"] == cover_record.schema_hash(policy) != image_result.schema_hash(policy)
    assert cover_record.gate(record, policy=policy)
    assert not cover_record.gate(record | {"prompt": "Another"}, policy=policy)
    assert list(files.spool().iterdir()) == []


@by_both_routes
@pytest.mark.parametrize(("mode", "retries"), [("strict", 3), ("moderate", 2), ("lenient", 1)])
def test_exhausted_retries_buy_and_store_nothing(route, mode, retries, studio, provider, image_api):
    provider.script(proposal("A cup."))
    run = studio(route(), mode).start(TOPIC)
    assert (run.error.code, len(provider.requests)) == ("contract_invalid", 1 + retries)
    assert (image_api.requests, stored()) == ([], [])


@by_both_routes
@pytest.mark.parametrize("mode", ["strict", "lenient"])
def test_a_jpeg_that_calls_itself_a_png_stores_nothing(route, mode, studio, provider, image_api):
    provider.script(proposal())
    image_api.answers = [drawn(picture("jpeg"), output_format="png")]
    run = studio(route(), mode).start(TOPIC)
    assert run.status == "failed"
    assert "calls itself png, but its bytes are jpeg" in run.error.message
    assert (len(image_api.requests), stored(), list(files.spool().iterdir())) == (1, [], [])


@pytest.mark.parametrize(("mode", "suffixes"), [("strict", set()), ("moderate", {".jpeg", ".json"})])
def test_an_honest_jpeg_is_up_to_the_mode(mode, suffixes, studio, provider, image_api):
    provider.script(proposal())
    image_api.answers = [drawn(picture("jpeg"), output_format="jpeg")]
    studio(cover.by_nodes(), mode).start(TOPIC)
    assert {it.suffix for it in stored()} == suffixes


@by_both_routes
@pytest.mark.parametrize("first", [Reply("Here is an idea."), Reply(calls=[("CoverPrompt", '{"prompt": oops')])])
def test_a_reply_that_is_no_proposal_is_repaired(route, first, studio, provider):
    provider.script(first, proposal())
    app = studio(route())
    run = app.start(TOPIC)
    assert (run.status, attempts(app, run)) == ("succeeded", ["gate.invalid", "gate.passed"])


@by_both_routes
def test_a_refusal_is_not_argued_with(route, studio, provider):
    provider.script(Reply("No.", ending="refusal"), proposal())
    run = studio(route()).start(TOPIC)
    assert (run.error.code, len(provider.requests), stored()) == ("contract_refused", 1, [])


@by_both_routes
@pytest.mark.parametrize("nth", [pytest.param(1, id="paying"), pytest.param(2, id="storing")])
@pytest.mark.parametrize("at", ["effect.sent", "effect.recorded"])
def test_a_kill_just_after(route, nth, at, studio, provider, image_api):
    provider.script(proposal())
    app = studio(route())
    crash(lambda: app.start(TOPIC), at=at, nth=nth)
    [run] = app.recover()
    assert (run.status, len(image_api.requests), len(stored("covers/*.json"))) == ("succeeded", 1, 1)


def test_a_run_keeps_its_policy_when_the_file_changes(make_app, provider, image_api, tmp_path):
    policy = tmp_path / "policy.yaml"
    shutil.copy(files.PROJECT / "policy.yaml", policy)
    provider.script(proposal())
    image_api.answers = [drawn(picture("jpeg"), output_format="jpeg")]
    app = make_app(cover.by_nodes(), policy=policy)
    crash(lambda: app.start(TOPIC), at="effect.sent")

    policy.write_text(policy.read_text().replace("STUDIO_MODE,strict", "STUDIO_MODE,lenient"))
    [old] = app.recover()
    assert (old.error.code, stored()) == ("contract_invalid", [])
    assert app.start(TOPIC).status == "succeeded"


def test_an_image_that_changes_after_the_gate_is_not_stored(studio, provider):
    provider.script(proposal())
    app = studio(cover.by_nodes())
    crash(lambda: app.start(TOPIC), at="effect.starting", nth=2)
    [image] = [it for it in files.spool().iterdir() if not it.suffix]
    image.write_bytes(picture("jpeg"))
    [run] = app.recover()
    assert (run.status, stored()) == ("failed", [])


def test_an_image_that_may_have_been_paid_for_waits_for_a_person(studio, provider, image_api):
    provider.script(proposal())
    image_api.answers = [(500, {}), drawn()]
    app = studio(cover.by_nodes())
    run = app.start(TOPIC)
    assert (run.status, run.effects[0].status, len(image_api.requests)) == ("waiting", "unknown", 1)
    lost = run.effects[0]
    resent = app.resolve(lost.id, NeverApplied(), attempt=lost.attempts, by=OPERATOR, reason="Not on the bill")
    assert resent.status == "succeeded"


def test_the_apis_refusal_is_passed_on_without_the_key(studio, provider, image_api):
    provider.script(proposal())
    image_api.answers = [(401, {"error": "Wrong key: image-key"})]
    run = studio(cover.by_nodes()).start(TOPIC)
    assert (run.status, run.effects[0].status, stored()) == ("failed", "failed", [])
    assert "Wrong key: [key]" in run.error.message


def test_a_reply_with_no_image_is_paid_for_and_fails_the_gate(studio, provider, image_api):
    provider.script(proposal())
    image_api.answers = [(200, {"data": []})]
    run = studio(cover.by_nodes()).start(TOPIC)
    assert (run.error.code, run.effects[0].status, stored()) == ("contract_invalid", "committed", [])


def test_a_busy_or_absent_api_was_sent_nothing(image_api, monkeypatch):
    image_api.answers = [(429, {})]
    with ungated(policy=Policy.load(files.PROJECT / "policy.yaml")), socket.socket() as deaf:
        with pytest.raises(NotSent, match="limiting"):
            images.generate_image(GOOD, 512, 512)
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("STUDIO_IMAGE_BASE_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(NotSent, match="cannot be reached"):
            images.generate_image(GOOD, 512, 512)
