from contextlib import ExitStack

import pytest

from tests.server.sso.browsers import Browser
from tests.support.identity_provider import IdentityProvider


@pytest.fixture(scope="session")
def running_provider():
    with IdentityProvider() as provider:
        yield provider


@pytest.fixture
def provider(running_provider):
    """Ann is in finance, and Bob has no role."""
    running_provider.add("ann", "Finance team")
    running_provider.add("bob", "Staff")
    yield running_provider
    running_provider.set(isDown=False, idToken=None)


@pytest.fixture
def browse():
    """Opens a new browser on a server, and signs a person in if one is named."""
    with ExitStack() as browsers:

        def browse(server, name=None):
            browser = browsers.enter_context(Browser(server))
            assert name is None or browser.sign_in(name) is None
            return browser

        yield browse
