"""A project with its own `Auth`. See `project/auth.py` for who may do what."""

from conformance.differential.script import Script, scenario

EMPTY = {"log": []}


@scenario(auth=True)
async def signing_in(s: Script) -> None:
    await s.see("no_token", s.threads.create(), words=True)
    await s.see("wrong_token", s.user("mallory").runs.stream(None, "plain", input=EMPTY), words=True)
    await s.see("ok", s.sdk.http.get("/ok"))
    await s.see("handler_says_no", s.user("guest").threads.create())
    await s.see("handler_raises", s.user("bob").threads.delete(s.tag), words=True)
    await s.see("handler_asserts", s.user("bob").store.get_item(["alice"], "k"), words=True)
    await s.see("seen", s.user("alice").runs.wait(None, "looking", input=EMPTY))


@scenario(auth=True)
async def others_threads(s: Script) -> None:
    alice, bob, mine = s.user("alice"), s.user("bob"), {"tag": s.tag}
    thread = (await s.see("create", alice.threads.create(metadata={**mine, "owner": "bob"})))["thread_id"]
    run = (await s.see("run", alice.runs.create(thread, "asking", input=EMPTY, after_seconds=1)))["run_id"]
    await s.see("own_join", alice.runs.join(thread, run))
    await s.see("own_search", alice.threads.search(metadata=mine, select=["thread_id"]))
    await s.see("search", bob.threads.search(metadata=mine))
    await s.see("count", bob.threads.count(metadata=mine))
    for name in ("get", "get_state", "get_history", "copy"):
        await s.see(name, getattr(bob.threads, name)(thread))
    for name in ("get", "join", "join_stream", "cancel"):
        await s.see(f"{name}_run", getattr(bob.runs, name)(thread, run))
    await s.see("list_runs", bob.runs.list(thread))
    await s.see("update", bob.threads.update(thread, metadata={}))
    await s.see("edit", bob.threads.update_state(thread, {"log": ["bob"]}))
    await s.see("resume", bob.runs.wait(thread, "asking", command={"resume": "bob"}))
    await s.see("take_over", bob.threads.create(thread_id=thread, if_exists="do_nothing"))
    await s.see("delete", s.user("carol").threads.delete(thread))
    await s.see("own_resume", alice.runs.wait(thread, "asking", command={"resume": "alice"}))
    await s.see("own_delete", alice.threads.delete(thread))


@scenario(auth=True)
async def shared_threads(s: Script) -> None:
    for labels in (["shared", "other"], ["other"]):
        thread = (await s.user("carol").threads.create(metadata={"team": "blue", "labels": labels}))["thread_id"]
        for name in ("carol", "dave", "alice"):
            await s.see(f"{labels[0]}_to_{name}", s.user(name).threads.get(thread))


@scenario(auth=True)
async def others_resources(s: Script) -> None:
    erin, bob = s.user("erin"), s.user("bob")
    id = (await s.see("assistant", erin.assistants.create("plain", name="Erin's")))["assistant_id"]
    await s.see("own_assistants", erin.assistants.search(select=["name"], limit=100))
    await s.see("own_run", erin.runs.wait(None, id, input=EMPTY))
    await s.see("run", bob.runs.wait(None, id, input=EMPTY))
    for name in ("get", "update", "get_schemas", "get_versions", "delete"):
        await s.see(f"{name}_assistant", getattr(bob.assistants, name)(id))
    cron = await s.see("cron", erin.crons.create(id, schedule="0 9 29 2 *", input=EMPTY))
    await s.see("own_crons", erin.crons.count())
    await s.see("crons", bob.crons.search())
    await s.see("delete_cron", bob.crons.delete(cron["cron_id"]))
    await s.see("own_put", erin.store.put_item(["erin"], "k", {"a": 1}))
    await s.see("own_items", erin.store.search_items(["erin"]))
    await s.see("own_namespaces", erin.store.list_namespaces(prefix=["erin"]))
    await s.see("items", bob.store.search_items(["erin"]))
    await s.see("put", bob.store.put_item(["erin"], "k", {}))
    await s.see("delete_item", bob.store.delete_item(["erin"], "k"))
