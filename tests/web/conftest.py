import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def require(found, what):
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed.")
    return found


@pytest.fixture(scope="session")
def node_modules():
    require(shutil.which("node") and (ROOT / "node_modules").is_dir(), "Node, with `npm ci`,")
    return ROOT / "node_modules"


@pytest.fixture(scope="module")
def browser():
    """Not for the session: while Playwright runs, this thread has an event loop."""
    from playwright.sync_api import expect, sync_playwright

    program = require(shutil.which("chromium") or shutil.which("google-chrome"), "Chromium")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program) as browser:
        yield browser


@pytest.fixture
def open_page(browser):
    """Each is another person's browser. No page may throw, break its CSP or ask anything of another address."""
    contexts, faults = [], []

    def open_page(server, key=None, at="", provider=None, **options):
        allowed = tuple(f"{it.url}/" for it in (server, provider) if it)
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda it: "Content Security Policy" in it.text and faults.append(it.text))
        page.on("request", lambda it: it.url.startswith(allowed) or faults.append(it.url))
        page.goto(f"{server.url}/console#{at}")
        if key:
            page.get_by_label("API key or token").fill(key)
            page.keyboard.press("Enter")
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert faults == []


@pytest.fixture
def serious_faults(node_modules):
    from playwright.sync_api import expect

    axe = (node_modules / "axe-core" / "axe.min.js").read_text()

    def find(page):
        expect(page.get_by_label("Loading")).to_have_count(0)
        if not page.evaluate("!!window.axe"):
            page.evaluate(axe)
        found = page.evaluate("axe.run({resultTypes: ['violations']})")["violations"]
        wide = page.evaluate("document.documentElement.scrollWidth > innerWidth")
        serious = [(it["id"], it["nodes"][0]["html"]) for it in found if it["impact"] in ("serious", "critical")]
        return serious + ["It is wider than the screen"] * wide

    return find
