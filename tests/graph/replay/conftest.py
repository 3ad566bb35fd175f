import itertools

import pytest

from counterfoil.testing import Provider, Reply


@pytest.fixture
def provider():
    """It never says the same thing twice."""
    numbers = itertools.count(1)

    def draft(request):
        text = f"Draft {next(numbers)}."
        return Reply(data={"body": text}) if "body" in str(request) else text

    with Provider(draft) as provider:
        yield provider
