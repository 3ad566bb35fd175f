import itertools
import os
import shutil
from contextlib import ExitStack
from functools import partial

import pytest
from dbos import DBOS

from counterfoil import App
from counterfoil.core import faults
from tests.support import postgres as postgres_support
from tests.support import selection
from tests.support import service as service_support
from tests.support.server import Server

os.environ.update(LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false")
# No test speaks TLS, and each HTTP client would spend a tenth of a second on reading certificates.
os.environ["SSL_CERT_DIR"] = os.path.dirname(__file__)
_THEIRS = ("SSL_CERT_FILE", "COUNTERFOIL_DB", "COUNTERFOIL_TRACE_", "OTEL_", "OPENAI_API_KEY", "ANTHROPIC_API_KEY")
for name in [it for it in os.environ if it.startswith((*_THEIRS, "COUNTERFOIL_ENCRYPTION_"))]:
    os.environ.pop(name, None)

NO_POSTGRES = "PostgreSQL's server programs (initdb, pg_ctl) were not found, so its half of the tests is skipped."
SHARE = pytest.StashKey[int]()


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="Run every test on both databases, and long random ones.")
    parser.addoption("--quick", action="store_true", help="Run a sample of each module, on SQLite alone.")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: this test takes several seconds, so --quick leaves it out")
    if config.getoption("--quick"):
        if config.getoption("--full"):
            raise pytest.UsageError("Give --quick or --full, not both.")
        return
    if os.environ.get("CI") and not postgres_support.find_binaries():
        raise pytest.UsageError("CI must run both databases, but PostgreSQL's server programs were not found.")
    if not config.getoption("--full"):
        config.stash[SHARE] = selection.choose_share(config.rootpath)
        # xdist's workers inherit it, so they agree even if a commit is made while they start.
        os.environ[selection.SHARE_VARIABLE] = str(config.stash[SHARE])


def pytest_report_header(config):
    if SHARE not in config.stash:
        return []
    return [f"PostgreSQL variants: one share of {selection.SHARES}, {selection.SHARE_VARIABLE}={config.stash[SHARE]}"]


def pytest_collection_modifyitems(config, items):
    if config.getoption("--full"):
        return
    chosen = set(
        selection.quick(items) if config.getoption("--quick") else selection.in_share(items, config.stash[SHARE])
    )
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]


def pytest_terminal_summary(terminalreporter, config):
    if not config.getoption("--quick") and not postgres_support.find_binaries():
        terminalreporter.write_line(NO_POSTGRES, yellow=True)
    elif not terminalreporter.showheader:  # -q hides the header, and a failure in CI has to be reproducible.
        for line in pytest_report_header(config):
            terminalreporter.write_line(line)


@pytest.fixture(scope="session")
def postgres(pytestconfig):
    if pytestconfig.getoption("--quick"):
        pytest.skip("--quick uses SQLite alone.")
    if not postgres_support.find_binaries():
        pytest.skip(NO_POSTGRES)
    with postgres_support.Postgres() as server:
        server.template = server.create()
        with App({}, server.url(server.template)) as app:
            app.runs()
        DBOS.migrate(server.url(server.template), schema="cf_dbos")
        yield server


@pytest.fixture
def postgres_db(postgres):
    name = postgres.create(postgres.template)
    yield postgres.url(name)
    postgres.drop(name)


@pytest.fixture(scope="session")
def pgvector(pytestconfig, postgres):
    """A second server, which offers the extension."""
    with postgres_support.pgvector_binaries(may_install=pytestconfig.getoption("--full")) as binaries:
        if binaries is None:
            pytest.skip("This PostgreSQL has no pgvector. With --full, micromamba fetches one that has.")
        with postgres_support.Postgres(binaries) as server:
            yield server


@pytest.fixture
def pgvector_db(pgvector):
    name = pgvector.create()
    yield pgvector.url(name)
    pgvector.drop(name)


@pytest.fixture
def sqlite_db(tmp_path, _counterfoil_template):
    return f"sqlite:///{shutil.copy(_counterfoil_template, tmp_path / 'test.db')}"


@pytest.fixture(params=["sqlite", "postgres"])
def db(request):
    """The URL of an empty database of each kind."""
    return request.getfixturevalue(f"{request.param}_db")


@pytest.fixture
def counterfoil_db(db):
    """So that the kit's `make_app` runs on both."""
    return db


@pytest.fixture(scope="session")
def service_port():
    process, port = service_support.launch()
    with process:
        yield port


@pytest.fixture
def service(service_port):
    return service_support.Service(service_port)


@pytest.fixture
def serve_on(tmp_path):
    """Starts servers on a database, and kills them after the test."""
    with ExitStack() as servers:
        folders = (tmp_path / f"project-{number}" for number in itertools.count())
        yield lambda db, build, **options: servers.enter_context(Server(next(folders), db, build, **options))


@pytest.fixture
def serve(db, serve_on):
    return partial(serve_on, db)


@pytest.fixture
def hooks():
    """This process's fault hooks, emptied after the test."""
    yield faults.hooks
    faults.hooks.clear()
