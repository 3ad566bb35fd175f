import json

from counterfoil import Principal
from counterfoil.store.resources import api_keys
from tests.support.agents import agent

TIMES = ("created_at", "revoked_at", "suspended_at", "expires_at")


def test_the_life_of_a_key_on_a_running_server(serve, empty):
    server = serve(lambda: agent([]))
    empty.env["COUNTERFOIL_DB"] = server.db
    assert server.http().get("/v1/me").status_code == 200

    first = empty("keys", "create", "ann", "--tenant", "acme", "--role", "operator", "--role", "finance").exits(0)
    [key] = first.out.splitlines()
    _, id, secret = key.split("_")
    assert "first key" in first.err
    assert secret not in first.err
    assert server.http().get("/v1/me").status_code == 401
    me = server.http(key).get("/v1/me").json()
    assert me == {"id": "ann", "tenant": "acme", "roles": ["finance", "operator"], "read_only": False}

    second = empty("keys", "create", "bo", "--json")
    bo = second.json()
    assert (second.err, server.http(bo.pop("key")).get("/v1/me").json()["roles"]) == ("", [])
    assert empty("keys", "list", "--tenant", "default", "--json").json() == [bo]
    assert bo.keys() == {"id", "user", "tenant", "roles", "status", *TIMES}

    server.sdk(key).crons.create("agent", schedule="0 0 1 1 *", input={"messages": []})
    colleague = server.sdk(server.key("olga", "operator", tenant="acme"))
    assert [cron["enabled"] for cron in colleague.crons.search()] == [True]
    assert "crons that were made with it have stopped" in empty("keys", "revoke", id[:6]).exits(0).out
    assert server.http(key).get("/v1/me").status_code == 401
    assert [cron["enabled"] for cron in colleague.crons.search()] == [False]
    assert "already revoked" in empty("keys", "revoke", key).exits(0).out

    listed = empty("keys", "list").exits(0).out
    assert [line.split()[1] for line in listed.splitlines()] == ["STATUS", "revoked", "active", "active"]
    assert secret not in listed + empty("keys", "list", "--json").out


def test_only_one_sure_key_is_revoked_and_no_error_repeats_a_secret(serve_on, sqlite_db, empty):
    server, empty.env["COUNTERFOIL_DB"] = serve_on(sqlite_db, lambda: agent([])), sqlite_db
    for id in ("abcd00000001", "abcd00000002"):
        server.write(lambda tx, id=id: api_keys.create(tx, api_keys.NewKey(id), Principal("ann")))
    empty("keys", "revoke", "").refuses(2, "at least 4")
    empty("keys", "revoke", "abcd").refuses(2, "more than one key")
    empty("keys", "revoke", "%%%%").refuses(4, "no key")
    stray = api_keys.NewKey()
    for given in (stray.text, stray.secret):
        assert stray.secret[:20] not in empty("keys", "revoke", given).exits(4).err
    assert [key["revoked_at"] for key in empty("keys", "list", "--json").json()] == [None, None]
    assert empty("keys", "revoke", "abcd00000001").exits(0).err == ""
    assert "No key is left" in empty("keys", "revoke", "abcd00000002").exits(0).err


def test_a_database_is_made_only_where_a_server_would_look(project, empty):
    before = project.files()
    empty("keys", "create", "ann").refuses(2, "no langgraph.json")
    project("keys", "create", "").refuses(2, "must be text")
    project("keys", "create", "ann", "--role", "finance,legal").refuses(2, "Repeat the option")
    project("keys", "revoke", "abcd").refuses(4, "no Counterfoil database")
    project("keys", "list", "--db", "typo.db").refuses(4, "no Counterfoil database")
    assert project("keys", "list", "--json").json() == []
    assert (empty.files(), project.files()) == ({}, before)

    assert "does not apply to keys" in project("keys", "list", COUNTERFOIL_URL="not used").exits(0).err
    project.configure(auth={"path": "./auth.py:auth"})
    made = project("keys", "create", "ann", "--json").exits(0)
    assert "does not use API keys" in made.err
    assert "first key" not in made.err
    assert [key["id"] for key in project("keys", "list", "--json").json()] == [json.loads(made.out)["id"]]
