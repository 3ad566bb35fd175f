"""A reply that has nothing to say keeps sending, so that no read timeout or proxy ends it."""

import json
from functools import partial
from itertools import islice

import pytest

from counterfoil.server.sdk import sse
from tests.server.desks import Chat
from tests.support.agents import pipeline


def held(service):
    def hold(_):
        service.wait("go")
        return {"log": ["done"]}

    sse._PING_SECONDS = 0.25
    return pipeline(hold)


@pytest.mark.parametrize(("path", "ping", "prefix"), [("stream", ": ping", "data: "), ("join", "", "")])
def test_a_quiet_reply_pings_again_and_again_and_then_gives_its_result(
    serve_on, sqlite_db, service, path, ping, prefix
):
    chat = Chat(serve_on(sqlite_db, partial(held, service)).sdk())
    run_id = chat.start({"log": []})

    with chat.sdk.http.client.stream("GET", f"/threads/{chat.id}/runs/{run_id}/{path}") as reply:
        lines = reply.iter_lines()
        pings = list(islice((line for line in lines if line == ping), 3))
        service.signal("go")
        data = [json.loads(line.removeprefix(prefix)) for line in lines if line.startswith(prefix + "{")]

    assert pings == [ping] * 3
    assert data[-1] == {"log": ["done"]}
