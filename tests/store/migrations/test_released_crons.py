"""A cron that 0.1.0 stored keeps its times. cronsim, which 0.1.0 used, says what those are."""

import random
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from cronsim import CronSim, CronSimError
from sqlalchemy import create_engine, text

from counterfoil.server.background.cron_schedule import next_time
from counterfoil.store.db import engines, probe
from counterfoil.store.migrations.schedules_0002 import rewritten
from tests.keeping.released.load import DATABASES, loaded

KEPT = Path(__file__).parents[2] / "keeping/released/0.1.0"
MONTHS = ["JAN", "feb", "Mar", "APR", "MAY", "JUN", "jul", "AUG", "SEP", "OCT", "NOV", "DEC"]
WEEKDAYS = ["SUN", "mon", "Tue", "WED", "THU", "FRI", "SAT"]
REWRITTEN = {
    "0 9 * * mon-fri": "0 9 * * mon-fri",
    "*/15 0 1,15 jul 5": "*/15 0 1,15 jul 5",
    "30 0 9 * * *": "0 9 * * * 30",
    "0 9-9 * * 1/2": "0 9 * * 0,1,3,5",
    "0 9 LW * *": "0 9 31W * *",
    "0 9 * * 5L": "0 9 * * L5",
    "0 9 */2 * 1": "0 9 */2 * 1#1,1#2,1#3,1#4,1#5",
    "0 9 13 * FRI#2": "0 9 13 * *; 0 9 * * 5#2",
}


def generated(rng):
    def field(low, high, names=(), special=()):
        def spelled(number):
            return names[number - low] if number - low < len(names) and rng.random() < 0.3 else str(number)

        def term():
            a, b = map(spelled, sorted(rng.choices(range(low, high + 1), k=2)))
            step = rng.randint(1, high // 2 + 2)
            plain = [a, b, f"{a}-{b}", f"{a}-{a}", f"{low}-{high}", f"*/{step}", f"{a}/{step}", f"{a}-{b}/{step}", "*"]
            return rng.choice(special if special and rng.random() < 0.3 else plain)

        return "*" if rng.random() < 0.2 else ",".join(term() for _ in range(rng.choice([1, 1, 2, 3])))

    counted = [f"{day}#{nth}" for day in (0, 1, 5, 7, "FRI") for nth in (1, 2, 5, "03")] + ["0L", "1L", "5L", "7L"] * 3
    days = [field(1, 31, special=["L", "LW", "l", "L/2"]), field(1, 12, MONTHS), field(0, 7, WEEKDAYS, counted)]
    if rng.random() < 0.7:  # Once a day, so that the times that are compared reach over many days.
        return " ".join(["30", "9", *days])
    return " ".join([*[field(0, 59)] * rng.randrange(2), field(0, 59), field(0, 23), *days])


def times(schedule, timezone, start, count):
    found, after = [], start.timestamp()
    while len(found) < count and (after := next_time(schedule, timezone, after, None)):
        found.append(after)
    return found


def test_generated_schedules_keep_their_times(request):
    rng, compared = random.Random(1), 0
    for _ in range(2000 if request.config.getoption("--full") else 200):
        schedule, start = generated(rng), datetime.fromtimestamp(rng.uniform(1.8e9, 1.9e9), UTC)
        try:
            expected = [it.timestamp() for it in islice(CronSim(schedule, start), 15)]
        except CronSimError:
            continue
        assert times(rewritten(schedule), None, start, 15) == expected, (schedule, rewritten(schedule), start)
        compared += 1
    assert compared > 150


@pytest.mark.parametrize("schedule", ["30 2 * * *", "0,30 1-3 * * *", "*/20 * * * *", "15 * * * *", "0 9 * * *"])
@pytest.mark.parametrize("day", [(3, 28), (10, 31)])
def test_they_keep_their_times_when_the_clocks_change(schedule, day):
    start = datetime(2027, *day, tzinfo=ZoneInfo("Europe/Paris"))
    expected = sorted({it.timestamp() for it in islice(CronSim(schedule, start), 16)})

    assert times(rewritten(schedule), "Europe/Paris", start, len(expected)) == expected


@pytest.mark.parametrize("name", DATABASES)
def test_the_migration_rewrites_stored_schedules(request, name):
    url = engines.parse(loaded(request, KEPT, name)[0])
    engine = create_engine(url)
    request.addfinalizer(engine.dispose)
    insert = """INSERT INTO cf_crons (id, tenant, assistant_id, creator, caller, schedule, payload, metadata, enabled,
        next_at, created_at, updated_at)
        VALUES (:id, 'default', 'agent', 'ann', '{}', :id, '{}', '{}', true, 5, 1, 1)"""
    with engine.begin() as connection:
        connection.execute(text(insert), [{"id": it} for it in REWRITTEN])

    probe.migrate(url)

    with engine.connect() as connection:
        assert dict(connection.execute(text("SELECT id, schedule FROM cf_crons WHERE next_at = 5")).all()) == REWRITTEN
