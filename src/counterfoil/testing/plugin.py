"""The pytest plugin and its fixtures. pytest loads it wherever Counterfoil is installed, so it imports little."""

import os
import re
import shutil
import sys
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from counterfoil.testing import live

if TYPE_CHECKING:
    from counterfoil.runtime.sync_app import App
    from counterfoil.testing.clock import Clock
    from counterfoil.testing.provider import Provider

# cassetter removes keys and cookies by itself. These name an account.
_PRIVATE_HEADERS = ["openai-organization", "openai-project", "anthropic-organization-id"]
_KEYS = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY")
_STOPPED = pytest.StashKey[list[str]]()
_GUARDED = pytest.StashKey[pytest.Item | None]()
_ALWAYS_LOADED = ("counterfoil.testing", "counterfoil.testing.live", __name__)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("counterfoil")
    group.addoption("--live-models", action="store_true", help="Let every test call real models.")
    group.addoption("--record-models", action="store_true", help="Record anew each test that uses `recording`.")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "live_model: this test may call a real model")


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session: pytest.Session) -> Generator[None, object, object]:
    """Guard against real model calls, once a session: unpatching after each test would undo longer-lived patches."""

    def refuse(address: str) -> None:
        if (item := session.config.stash.get(_GUARDED, None)) is not None and _is_in_use():
            item.stash.setdefault(_STOPPED, []).append(address)
            _fail_for(address)

    with live.stopped(refuse):
        return (yield)


def _is_in_use() -> bool:
    """Return whether the tests import Counterfoil. A project that only has it installed keeps its own rules."""
    return any(name.startswith("counterfoil.") and name not in _ALWAYS_LOADED for name in list(sys.modules))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    option = item.config.getoption
    is_recording = option("record_models") and "recording" in getattr(item, "fixturenames", ())
    is_free = option("live_models") or is_recording or item.get_closest_marker("live_model")
    item.config.stash[_GUARDED] = None if is_free else item
    try:
        return (yield)
    finally:
        item.config.stash[_GUARDED] = None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """Fail a test that tried to call a real model. A run swallows its nodes' errors, so the test might pass."""
    try:
        yield
    finally:
        for address in item.stash.get(_STOPPED, [])[:1]:
            _fail_for(address)


def _fail_for(address: str) -> None:
    advice = "Use the fixture `provider` or `recording`, mark it `live_model`, or pass --live-models."
    pytest.fail(f"This test tried to call a real model, at {address}. {advice}", pytrace=False)


@pytest.fixture(scope="session")
def _counterfoil_template(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Create one migrated database for tests to copy, since migrating takes longer than most tests do."""
    from counterfoil.store.db.probe import create

    return create(tmp_path_factory.mktemp("counterfoil") / "template.db")


@pytest.fixture
def counterfoil_db(tmp_path: Path, _counterfoil_template: Path) -> str:
    """Return the URL of an empty SQLite database. Override this fixture to test on PostgreSQL."""
    return f"sqlite:///{shutil.copy(_counterfoil_template, tmp_path / 'test.db')}"


@pytest.fixture
def make_app(counterfoil_db: str) -> Iterator[Callable[..., "App"]]:
    """`make_app(graph, **options)` gives an `App` on `counterfoil_db`, which is closed after the test."""
    from counterfoil.runtime.sync_app import App

    apps: list[App] = []

    def make(graph: Any, **options: Any) -> App:
        apps.append(App(graph, counterfoil_db, **options))
        return apps[-1]

    yield make
    for app in apps:
        app.close(wait=False)


@pytest.fixture
def clock(counterfoil_db: str, monkeypatch: pytest.MonkeyPatch) -> "Clock":
    """Control the database's clock, by which timers fire, waits time out and leases lapse. It keeps ticking."""
    from counterfoil.store.db import engines
    from counterfoil.testing.clock import Clock

    monkeypatch.setattr(engines.clock_offset, "seconds", 0.0)
    return Clock(counterfoil_db)


@pytest.fixture
def provider(monkeypatch: pytest.MonkeyPatch) -> Iterator["Provider"]:
    """Start a `Provider`, which any OpenAI or Anthropic client that is made in the test will call."""
    from counterfoil.testing.provider import Provider

    with Provider() as provider:
        for name, value in provider.env.items():
            monkeypatch.setenv(name, value)
        yield provider


def _secrets() -> set[str]:
    return {it for name, it in os.environ.items() if re.search("KEY|TOKEN|SECRET|PASSWORD", name) and len(it) >= 12}


@pytest.fixture
def recording(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Iterator[Path]:
    """Replay the test's calls to models from `cassettes/MODULE/TEST.yaml`, or with --record-models write that file."""
    try:
        from cassetter import use_cassette
    except ModuleNotFoundError:
        pytest.fail("`recording` needs the testing extra. Install it with: pip install cassetter", pytrace=False)
    name = re.sub(r"[^\w.-]+", "_", request.node.nodeid.partition("::")[2])
    file = request.path.parent / "cassettes" / request.path.stem / f"{name}.yaml"
    if not (is_recording := request.config.getoption("record_models")) and not file.exists():
        pytest.fail(f"There is no {file}. Run this test once with --record-models.", pytrace=False)
    for key in () if is_recording else _KEYS:
        monkeypatch.setenv(key, "replayed")
    secrets = _secrets()
    mode = "rewrite" if is_recording else "none"
    with use_cassette(file, record_mode=mode, filter_headers=_PRIVATE_HEADERS, before_record_request=live.only_models):
        yield file
    if is_recording and file.exists():  # A prompt, or a provider's error, may quote one.
        text = file.read_text(encoding="utf-8")
        for secret in sorted(secrets | _secrets(), key=len, reverse=True):  # The test may have loaded more.
            text = text.replace(secret, "FILTERED")
        file.write_text(text, encoding="utf-8")
