"""A project's own `Auth`. The token is the user's name."""

from langgraph_sdk import Auth

auth = Auth()
TEAMS = {"alice": "red", "bob": "red", "carol": "blue", "dave": "blue", "erin": "green", "guest": "none"}


@auth.authenticate
async def authenticate(authorization: str | None):
    name = (authorization or "").removeprefix("Bearer ")
    if name not in TEAMS:
        raise Auth.exceptions.HTTPException(401, "Who are you?")
    return {"identity": name, "team": TEAMS[name], "permissions": ["write"]}


def own(ctx, value):
    if ctx.user.identity == "guest":
        return False
    value.setdefault("metadata", {}).update(owner=ctx.user.identity)
    return {"owner": ctx.user.identity}


@auth.on.threads
async def threads(ctx, value):
    return own(ctx, value)


@auth.on.threads.read
async def read_thread(ctx, value):
    shared = {"$and": [{"team": {"$eq": ctx.user["team"]}}, {"labels": {"$contains": "shared"}}]}
    return {"$or": [{"owner": ctx.user.identity}, shared]}


@auth.on.threads.delete
async def delete_thread(ctx, value):
    if ctx.user.identity == "bob":
        raise Auth.exceptions.HTTPException(402, "Pay first.")
    return {"owner": ctx.user.identity}


@auth.on.assistants
async def assistants(ctx, value):
    return own(ctx, value)


@auth.on.crons
async def crons(ctx, value):
    return own(ctx, value)


@auth.on.store
async def store(ctx, value):
    assert value["namespace"][:1] == (ctx.user.identity,), "Not yours."
