from contextlib import closing

import pytest

from counterfoil.store.db import engines
from counterfoil.store.db.database import Database
from tests.keeping.whole import findings
from tests.store.admin.shop import Shop, desk


@pytest.fixture
def shop(db, make_app, service, clock):
    with closing(Database(engines.parse(db), 10)) as store:
        yield Shop(make_app(desk(service)), store, clock)
    assert findings(db) == {}
