"""The console's figures for a run that is under way, in Chromium."""

import re

from playwright.sync_api import expect

from tests.runtime.telemetry.test_cut_short import EMPTY, endless
from tests.support.agents import pipeline


def test_active_time_grows_during_a_step_that_has_no_events(serve_on, sqlite_db, open_page):
    server = serve_on(sqlite_db, lambda: pipeline(endless))
    run = server.http().post("/v1/runs", json={"input": EMPTY}).json()
    line = open_page(server, at=f"/runs/{run['id']}").get_by_role("listitem").filter(has_text="active time")

    for _ in range(2):
        expect(line).to_contain_text(re.compile(r"\d s"))
        expect(line).not_to_have_text(line.text_content())
    server.http().post(f"/v1/runs/{run['id']}/cancel").raise_for_status()
