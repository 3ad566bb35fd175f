"""Each setting of LangGraph's server is followed, refused, or without effect on results."""

import json

import pytest
from fastapi import APIRouter, FastAPI, Request
from langgraph_sdk import Auth

from counterfoil import InvalidInput
from counterfoil.runtime.project.manifest import Project
from counterfoil.server import manifest
from counterfoil.store.encryption.cipher import VARIABLE
from tests.server.background.test_webhooks import is_allowed, listen, quick, settings  # noqa: F401
from tests.support.server import refusal

PATH = {"path": "./a.py:b"}


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)

    def read(keys=None, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        (tmp_path / "langgraph.json").write_text(json.dumps({"graphs": {}, **(keys or {})}))
        return manifest.read(Project.read(tmp_path))

    return read


def test_keys_that_change_nothing_pass_in_silence(read):
    keys = {
        "$schema": "x",
        "//": "a note",
        "_comment": "x",
        "author": "Ada",
        "version": "1",
        "description": "Hi",
        "python_version": "3.12",
        "base_image": "x",
        "source": {"kind": "uv"},
        "ui": {},
        "encryption": None,
        "auth": {**PATH, "disable_studio_auth": True, "cache": {"max_size": 1}, "allow_langsmith_api_keys": False},
        "http": {"disable_a2a": True, "cors": None, "logging_headers": {"includes": ["a"]}, "comment": "x"},
        "store": {"ttl": {"default_ttl": 5, "sweep_interval_minutes": 1}},
        "checkpointer": {"backend": "default", "serde": {"pickle_fallback": False}, "ttl": {"strategy": "keep_latest"}},
    }
    same = {"LANGGRAPH_AUTH_TYPE": "noop", "FF_CRONS_ENABLED": "True", "LANGGRAPH_STORE": json.dumps(keys["store"])}

    found, warnings = read(keys, **same, LANGGRAPH_AES_KEY="", LANGGRAPH_HTTP="{}")

    assert (warnings, found.thread_ttl) == ([], None)


def test_a_feature_that_is_left_out_and_another_tools_key_are_named(read):
    _, warnings = read({"ui": {"agent": "./ui.tsx"}, "priority": PATH, "port": 8000, "url": "https://a.example"})

    assert [it.split("`")[1] for it in warnings] == ["ui", "priority", "port", "url"]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"encryption": PATH}, "`encryption`.*unencrypted"),
        ({"checkpointer": PATH}, "`checkpointer.path`.*db import"),
        ({"checkpointer": {"backend": "mongo"}}, "`checkpointer.backend`"),
        ({"checkpointer": {"serde": {"pickle_fallback": True}}}, "pickle_fallback`.*set it to false"),
        ({"checkpointer": {"ttl": {"strategy": "keep_latest", "default_ttl": 5}}}, "KEEP_CHECKPOINTS"),
        ({"store": PATH}, "`store.path`"),
        ({"auth": {**PATH, "allow_langsmith_api_keys": True}}, "allow_langsmith_api_keys"),
        ({"auht": PATH}, "Did you mean `auth`"),
        ({"Auth ": PATH}, "Did you mean `auth`"),
        ({"encrypton": PATH}, "Did you mean `encryption`"),
        ({"authentication": PATH}, "`authentication`.*could change results"),
        ({"policy": "./policy.yaml"}, "Did you mean `counterfoil.policy`"),
        ({"disable_store": True}, "Did you mean `http.disable_store`"),
        ({"http.disable_store": True}, "`http.disable_store`"),
        ({"http": {"disable_stores": True}}, "Did you mean `http.disable_store`"),
        ({"http": {"cors": {"allow_origin": "*"}}}, "Did you mean `http.cors.allow_origins`"),
        ({"http": {"firewall": False}}, "`http.firewall`.*could change results"),
        ({"store": {"ttl": {"default_tll": 5}}}, "Did you mean `store.ttl.default_ttl`"),
        ({"http": {"middleware_order": "auth-first"}}, "'auth_first'"),
        ({"checkpointer": {"ttl": {"default_ttl": -1}}}, "checkpointer.ttl.default_ttl"),
        ({"auth": {}}, "auth.path"),
        ({"http": {"cors": {"allow_origin_regex": "("}}}, "http.cors.allow_origin_regex"),
        ({"webhooks": {"allowed_fields": ["value"]}}, "webhooks.allowed_fields"),
        ({"webhooks": {"headers": {"a": "${{ env.HOME }}"}}}, "env.LG_WEBHOOK_TOKEN"),
        ({"webhooks": {"headers": {"a": "${{ env.LG_WEBHOOK_ABSENT }}"}}}, "LG_WEBHOOK_ABSENT is not set"),
        ({"webhooks": {"headers": {"a": "b\nc: d"}}}, "one line"),
        ({"store": PATH, "encryption": PATH}, "`store.path`.*`encryption`"),
    ],
)
def test_a_key_that_must_not_be_passed_over_is_refused(read, keys, words):
    with pytest.raises(InvalidInput, match=words):
        read(keys)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("LANGGRAPH_AES_KEY", "sixteen byte key"),
        ("LANGGRAPH_AUTH", json.dumps(PATH)),
        ("LANGGRAPH_HTTP", "{broken"),
        ("LANGGRAPH_AUTH_TYPE", "langsmith"),
        ("LANGGRAPH_CONFIG", '{"agent": {"recursion_limit": 3}}'),
        ("LS_DEFAULT_CHECKPOINTER_BACKEND", "mongo"),
        ("BG_JOB_TIMEOUT_SECS", "600"),
        ("FF_CRONS_ENABLED", "false"),
        ("HTTP_MAX_REQUEST_BODY_BYTES", "1000"),
        ("MOUNT_PREFIX", "api"),
        ("CORS_CONFIG", '{"allow_origin": ["https://a.example"]}'),
        ("LANGGRAPH_THREAD_TTL", "a week"),
    ],
)
def test_a_variable_that_must_not_be_passed_over_is_refused_without_its_value(read, name, value):
    with pytest.raises(InvalidInput, match=name) as refused:
        read(**{name: value})
    assert value not in refused.value.message


def test_variables_that_stand_for_keys_are_followed(read):
    keys = {"http": {"mount_prefix": "/file", "configurable_headers": {"include": ["x-*"], "exclude": ["x-pin"]}}}
    origins = "https://a.example, https://b.example"
    encrypted = {"LANGGRAPH_AES_KEY": "sixteen byte key", VARIABLE: "ours"}

    found, _ = read(keys, MOUNT_PREFIX="/api", CORS_ALLOW_ORIGINS=origins, LANGGRAPH_THREAD_TTL="2", **encrypted)

    assert (found.http.mount_prefix, found.thread_ttl) == ("/api", 120)
    assert found.http.cors.allow_origins == origins.split(", ")
    assert (found.http.configurable_headers.includes, found.http.configurable_headers.excludes) == (["x-*"], ["x-pin"])
    assert read(CORS_CONFIG='{"allow_origins": ["https://c.example"]}')[0].http.cors.names("https://c.example")
    assert manifest.ServerManifest().http.mount_prefix == ""


def test_a_policy_for_addresses_is_as_strict_as_on_langgraphs_server():
    def allows(address, **url):
        return is_allowed(address, webhooks={"url": {"allowed_domains": ["ours.example"], **url}})

    assert allows("https://ours.example")
    assert allows("http://ours.example", require_https=False)
    assert not allows("http://ours.example")
    assert not allows("https://ours.example", allowed_ports=[8443])
    assert not allows("https://ours.example/long", max_url_length=22)


def test_a_runs_webhook_has_the_projects_headers_and_only_its_fields(serve_on, sqlite_db, listen):  # noqa: F811
    own, operators = listen(), listen()
    webhooks = {"headers": {"Authorization": "Bearer ${{ env.LG_WEBHOOK_A }}"}, "allowed_fields": ["status"]}
    env = {**settings(operators, hosts=[own]), "LG_WEBHOOK_A": "secret"}
    server = serve_on(sqlite_db, quick, manifest={"webhooks": webhooks}, env=env)

    server.sdk().runs.wait(None, "agent", input={"log": []}, webhook=own.url)

    assert own.verified(1) == [{"status": "success"}]
    assert operators.verified(1)[0]["type"] == "run.ended"
    assert [it.requests[0][0].get("authorization") for it in (own, operators)] == ["Bearer secret", None]


def with_middleware_that_needs_a_user():
    auth, app, router, seen = Auth(), FastAPI(), APIRouter(), []

    @auth.authenticate
    async def authenticate(authorization, path_params, body):
        assert authorization
        seen.append([path_params, body])
        return authorization

    @app.middleware("http")
    async def stamp(request, call_next):
        seen.append(request.user.identity)
        return await call_next(request)

    @router.get("/seen/{word}")
    def tell(request: Request):
        return seen

    app.include_router(router)
    return {"agent": quick(), "auth": auth, "app": app}


def test_with_auth_first_middleware_sees_only_known_callers_who_are_authenticated_once(serve_on, sqlite_db):
    http = {"middleware_order": "auth_first", "mount_prefix": "/api"}
    server = serve_on(sqlite_db, with_middleware_that_needs_a_user, manifest={"http": http})
    nobody, alice = server.http(), server.http(authorization="alice")

    assert [nobody.get(f"/api/{it}").status_code for it in ("seen/a", "threads/t", "v1/me", "none")] == [401] * 4
    assert nobody.get("/api/info").status_code == nobody.get("/api/").status_code == 200
    assert alice.post("/api/threads", json={"thread_id": "t"}).json()["thread_id"] == "t"
    assert refusal(lambda: alice.get("/api/threads/u").raise_for_status())["status"] == 404

    asked = [[{}, {"thread_id": "t"}], [{"thread_id": "u"}, None], [{"word": "b"}, None]]
    assert alice.get("/api/seen/b").json() == [step for it in asked for step in (it, "alice")]
