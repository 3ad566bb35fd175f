"""Writes the databases that are kept from this release: `python -m tests.keeping.released.make`

They go into folders named for the version in pyproject.toml. Once that version is released, leave its folders alone.
"""

import getpass
import json
import lzma
import os
import re
import socket
import sqlite3
import subprocess
import sys
import tempfile
import zlib
from contextlib import closing, suppress
from importlib.metadata import version
from pathlib import Path
from unittest import mock

from sqlalchemy import select

from counterfoil import Applied, Declined
from counterfoil.store import schema
from counterfoil.store.admin import sessions
from counterfoil.store.db import engines
from counterfoil.store.encryption import cipher
from tests.keeping.released.desk import CUSTOMER, STAFF, open_desk, says, turn
from tests.keeping.released.load import DATABASES
from tests.keeping.released.trips import BANK, TERMS, open_trips
from tests.keeping.whole import back_up
from tests.support.postgres import Postgres, find_binaries

HERE = Path(__file__).parent
_TURNS = {"plain": 100, "encrypted": 5}  # What is encrypted does not compress.
# What only psql, or only a server as new as pg_dump, would understand.
_UNPORTABLE = r"(?m)^(--.*|\\(un)?restrict .*|SET (?!client_encoding|standard_conforming_strings).*;)\n"


def fill(db, turns):
    """Returns the idempotency key with which each order was sent."""
    keys = {}

    def send(order, key):
        keys[order] = key
        if order.startswith("lost"):
            raise TimeoutError("No answer.")
        return {"receipt": order}

    with open_desk(db, send) as app:
        for number in range(turns):
            app.start(says(turn(number)), thread="long", by=CUSTOMER)
        for name, cents in (("paid", 50), ("pending", 500), ("lost-applied", 50), ("lost-unsent", 50)):
            app.start(says(f"refund {name} {cents}"), thread=name, request_id=name, by=CUSTOMER)
        app.answer(app.start(says("ask"), thread="asking", by=CUSTOMER).questions[0].id, "Ada", by=CUSTOMER)
        app.start(says("refund queued 50"), thread="queued", by=CUSTOMER, wait=False)
    return keys


def fill_trips(db):
    """Leave a trip at each of its waits, and one undone. Return the idempotency keys that were used."""
    keys = []
    with open_trips(db, lambda action, key, **arguments: keys.append(key)) as app:
        app.start({"id": "papers", "terms": TERMS}, thread="papers", by=CUSTOMER)
        approvals = {}
        for trip in ("pending", "edited", "accepted", "asleep", "undone"):
            run = app.start({"id": trip}, thread=trip, by=CUSTOMER)
            app.signal(trip, "passport", "X1", by=BANK)
            approvals[trip] = app.run(run.id, by=CUSTOMER).approvals[0].id
        for trip in ("accepted", "asleep", "undone"):
            app.approve(approvals[trip], by=STAFF)
        app.complete("transfer of undone", Declined("No funds."), by=BANK)
        app.complete("transfer of asleep", Applied("receipt of asleep"), by=BANK)
        app.signal("asleep", "home", by=BANK)  # Before anything waits for it.
        app.approve(approvals["edited"], arguments={"cents": 9000}, by=STAFF, wait=False)
    return keys


def require_anonymous_rows(db):
    with sessions.reading(engines.parse(db)) as connection, sessions.decrypting(connection):
        for table in schema.metadata.sorted_tables:
            for row in connection.execute(select(table)):
                for value in row:
                    require_anonymous(value if isinstance(value, bytes) else str(value).encode(), table.name)


def require_anonymous(content, where):
    with suppress(zlib.error):
        content = zlib.decompress(content)
    for private in (
        Path.cwd(),
        Path.home(),
        sys.prefix,
        tempfile.gettempdir(),
        socket.gethostname(),
        getpass.getuser(),
    ):
        if len(str(private)) > 3 and re.search(rb"(?<!\w)%b\b" % re.escape(str(private).encode()), content):
            sys.exit(f"{where} holds {private}, which is of this machine. Nothing was written.")


def databases(fill, encryption_key):
    """Return the files of four databases that `fill(db, is_encrypted)` has written, and a backup of one, by name."""
    os.environ["LANGSMITH_TRACING"] = "false"
    files = {}
    with tempfile.TemporaryDirectory() as folder, Postgres() as postgres:
        for suffix, key in (("", ""), ("-encrypted", encryption_key)):
            os.environ[cipher.VARIABLE] = key
            file, url = Path(folder, f"sqlite{suffix}.db"), postgres.url(database := postgres.create())
            for db in (f"sqlite:///{file}", url):
                with mock.patch("socket.gethostname", return_value="example"):
                    fill(db, bool(key))
                require_anonymous_rows(db)
            with closing(sqlite3.connect(file)) as connection:
                connection.execute("VACUUM")  # Closing it then empties the WAL into the file.
            files[file.name] = file.read_bytes()
            # A loaded copy stands for the original, so it must not be refused as a dump that has forgotten payments.
            postgres.execute("DELETE FROM cf_settings WHERE name = 'postgres_place'", database)
            command = [find_binaries() / "pg_dump", "--rows-per-insert=100", "--no-owner", "--no-privileges", url]
            dump = subprocess.run(command, check=True, capture_output=True, encoding="utf-8").stdout
            files[f"postgres{suffix}.sql"] = re.sub(_UNPORTABLE, "", dump).encode()
        files["backup-encrypted"] = back_up(f"sqlite:///{file}", Path(folder, "backup")).read_bytes()
    return files


def keep(target, files, facts):
    for name, content in files.items():
        require_anonymous(content, name)
    target.mkdir(exist_ok=True)
    for name, content in files.items():
        (target / f"{name}.xz").write_bytes(lzma.compress(content))
    (target / "facts.json").write_text(json.dumps(facts, indent=2) + "\n")
    print(f"Wrote {target}")


def main():
    facts = {"encryption_key": cipher.new_key(), "turns": _TURNS}

    def fill_desk(db, is_encrypted):
        facts["idempotency_keys"] = fill(db, _TURNS["encrypted" if is_encrypted else "plain"])

    def fill_agency(db, _):
        trips["idempotency_keys"] = fill_trips(db)

    release, key = version("counterfoil"), facts["encryption_key"]
    trips = {"encryption_key": key}
    keep(HERE / release, databases(fill_desk, key), facts)
    files = databases(fill_agency, key)
    keep(HERE / f"trips-{release}", {name: files[name] for name in DATABASES}, trips)


if __name__ == "__main__":
    main()
