from contextlib import ExitStack, closing

import pytest

from counterfoil import App
from counterfoil.gate.call import disabled_effects
from tests.support.shops import HttpShop, Shop


@pytest.fixture(scope="session")
def http_shop():
    server = HttpShop()
    yield server
    server.kill()


@pytest.fixture
def make_shop(request, tmp_path, service):
    """`alone` is for a test that kills its HTTP server."""
    with ExitStack() as stack:

        def make(transport, protocol="auto", alone=False):
            http = None if transport == "stdio" else HttpShop() if alone else request.getfixturevalue("http_shop")
            if http and alone:
                stack.callback(http.kill)
            return stack.enter_context(closing(Shop(tmp_path, service, http, protocol)))

        yield make
    disabled_effects.effects.clear()


@pytest.fixture
def shop(make_shop):
    return make_shop("http")


@pytest.fixture
def app_of(sqlite_db):
    """For what does not depend on the database."""
    with ExitStack() as stack:
        yield lambda graph, **options: stack.enter_context(App(graph, sqlite_db, **options))
