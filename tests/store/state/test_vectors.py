"""Vectors go wherever their memories go, and nowhere else. Text can be recovered from them."""

from functools import partial

import psycopg
import pytest
from sqlalchemy import event

from counterfoil import App
from counterfoil.store.admin import copy_database
from counterfoil.store.db import engines
from counterfoil.store.encryption import cipher, rotation
from counterfoil.store.state import vectors
from tests.keeping.whole import back_up, findings, restore
from tests.store.desk import by_hand
from tests.store.marked import opened, stored
from tests.support.agents import OPERATOR
from tests.support.embedding import FACTS, Model, embed, on_every_database, recall, remember, through

PEANUTS = vectors.packed(embed([FACTS["allergy"]])[0])


def do(db, job):
    """What the job returns in a new app, and how many memories were embedded for it."""
    model = Model()
    with through(partial(App, db=db, index={"embed": model, "fields": ["text"]})) as within:
        return within(job), len({*model.texts} & {*FACTS.values()})


def readable(db):
    """The columns from which a vector can be read without a key."""
    return {name for name, it in stored(db) if (PEANUTS in it if isinstance(it, bytes) else it and "floats" in name)}


def rotate(db, monkeypatch, *keys):
    monkeypatch.setenv(cipher.VARIABLE, ",".join(keys))
    with opened(db) as database:
        rotation.rotate(database)
    monkeypatch.setenv(cipher.VARIABLE, keys[0])


def is_by_pgvector(db):
    """Whether PostgreSQL computes the scores of a search, which must be right either way."""
    statements = []

    def job(store):
        event.listen(store._db._engine, "before_cursor_execute", lambda *given: statements.append(given[2]))
        return recall(store)

    assert do(db, job) == (["allergy"], 0)
    return "inner_product(" in str(statements)


@on_every_database
def test_they_are_encrypted_rotated_and_decrypted_with_their_memories(db, monkeypatch):
    old, new = cipher.new_key(), cipher.new_key()
    do(db, remember)
    plain = readable(db)
    assert "memories.vectors" in plain

    for keys in ([old], [new, old]):
        rotate(db, monkeypatch, *keys)
        assert (do(db, recall), readable(db), findings(db)) == ((["allergy"], 0), set(), {})
    do(db, remember)
    assert readable(db) == set()

    rotate(db, monkeypatch, cipher.NONE, new)
    assert (do(db, recall), readable(db)) == ((["allergy"], 0), plain)


@on_every_database
def test_they_are_erased_with_their_memories(db):
    do(db, remember)
    assert readable(db)

    with App({}, db) as app:
        app.erase(user="alice", by=OPERATOR)

    assert readable(db) == set()


def test_the_check_finds_one_that_was_altered(sqlite_db, monkeypatch):
    monkeypatch.setenv(cipher.VARIABLE, cipher.new_key())
    do(sqlite_db, remember)
    with by_hand(sqlite_db) as run:
        run("UPDATE cf_memories SET vectors = substr(vectors, 1, 99)")

    assert "A value in cf_memories cannot be read" in findings(sqlite_db)["payloads"]


@on_every_database
def test_they_survive_a_backup_and_a_copy_between_any_two_databases(db, tmp_path, postgres, request):
    file, target = f"sqlite:///{tmp_path}/restored.db", postgres.create()
    request.addfinalizer(partial(postgres.drop, target))
    do(db, remember)

    restore(back_up(db, tmp_path / "saved"), file)
    assert (do(file, recall), findings(file)) == ((["allergy"], 0), {})
    copy_database.move(engines.parse(file), engines.parse(postgres.url(target)), str)
    assert (do(postgres.url(target), recall), findings(postgres.url(target))) == ((["allergy"], 0), {})


class TestPgvector:
    def test_it_takes_over_a_database_that_was_restored_from_one_without_it(self, sqlite_db, pgvector_db, tmp_path):
        do(sqlite_db, remember)
        restore(back_up(sqlite_db, tmp_path / "saved"), pgvector_db)

        assert is_by_pgvector(pgvector_db)
        assert readable(pgvector_db) == {"memories.vectors", "memories.floats"}

    def test_it_can_be_dropped_while_an_app_is_open(self, pgvector_db):
        def job(store):
            remember(store)
            with psycopg.connect(pgvector_db) as connection:
                connection.execute("DROP EXTENSION vector")  # It would refuse if anything depended on it.
            return recall(store)

        assert do(pgvector_db, job) == (["allergy"], 4)

    @pytest.mark.parametrize(
        ("setup", "is_used"),
        [
            ("SELECT 1", False),
            ("CREATE EXTENSION vector SCHEMA {schema}", False),
            ("CREATE EXTENSION vector SCHEMA {schema}; GRANT USAGE ON SCHEMA {schema} TO PUBLIC", True),
            ("CREATE EXTENSION vector; REVOKE EXECUTE ON ALL FUNCTIONS IN SCHEMA public FROM PUBLIC", False),
        ],
        ids=["not created", "closed schema", "open schema", "closed functions"],
    )
    def test_a_plain_role_uses_it_only_where_it_may(self, pgvector_db, setup, is_used):
        role, schema = pgvector_db.rpartition("/")[2], '"Our extensions"'
        with psycopg.connect(pgvector_db) as connection:
            connection.execute(f"CREATE ROLE {role} LOGIN; GRANT ALL ON SCHEMA public TO {role}")
            connection.execute(f"CREATE SCHEMA {schema}; {setup.format(schema=schema)}")
        db = pgvector_db.replace("test@", f"{role}@")
        do(db, remember)

        assert is_by_pgvector(db) == is_used
