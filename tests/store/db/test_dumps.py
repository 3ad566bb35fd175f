"""A PostgreSQL database that `pg_dump` and `pg_restore` brought back."""

import subprocess

import pytest

from counterfoil import App, Conflict
from tests.cli.command import Project
from tests.support.agents import pipeline
from tests.support.effects import make_refund
from tests.support.postgres import Postgres, find_binaries


def dump(url):
    return subprocess.run([find_binaries() / "pg_dump", "--format=custom", url], check=True, capture_output=True).stdout


def loaded(server, content):
    url = server.url(server.create())
    subprocess.run([find_binaries() / "pg_restore", "--dbname", url], input=content, check=True)
    return url


@pytest.fixture
def pay(service):
    refund = make_refund(service)
    graph = pipeline(("pay", lambda state: {"log": [refund(state["log"][0], 5)]}))

    def pay(url, order):
        with App(graph, url) as app:
            return app.start({"log": [order]})

    return pay


def test_what_was_paid_after_the_dump_is_not_paid_again(postgres, pay, service, tmp_path):
    url = postgres.url(postgres.create())
    pay(url, "A1")
    content = dump(url)
    pay(url, "A2")
    restored = loaded(postgres, content)

    with pytest.raises(Conflict, match="db restore --in-place") as refused:
        pay(restored, "A2")
    assert refused.value.code == "database_went_back"

    Project(tmp_path)("db", "restore", "--in-place", "--db", restored).exits(0)
    assert (pay(restored, "A2").approvals[0].doubtful, service.count()) == (True, 2)


def test_a_second_restore_shows_though_a_new_cluster_gives_the_tables_the_same_oids(postgres, pay, tmp_path):
    url = postgres.url(postgres.create())
    pay(url, "A1")
    with Postgres() as second, Postgres() as third:
        url = loaded(second, dump(url))
        Project(tmp_path)("db", "restore", "--in-place", "--db", url).exits(0)

        with pytest.raises(Conflict, match="loaded from a dump"):
            pay(loaded(third, dump(url)), "A2")


def test_maintenance_and_a_physical_copy_are_not_taken_for_a_dump(postgres, pay):
    name = postgres.create()
    pay(postgres.url(name), "A")
    for number, work in enumerate(("VACUUM FULL FREEZE", "UPDATE cf_settings SET value = value")):  # As by pg_repack.
        postgres.execute(work, name)
        assert pay(postgres.url(name), f"A{number}").status == "succeeded"

    assert pay(postgres.url(postgres.create(template=name)), "B").status == "succeeded"
