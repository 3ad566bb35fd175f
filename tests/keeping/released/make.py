"""Writes the databases that are kept from this release: `python -m tests.keeping.released.make`

They go into a folder named for the version in pyproject.toml. Once that version is released, leave its folder alone.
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

from counterfoil.store import engines, schema, sealing
from counterfoil.store.whole import sessions
from tests.keeping.released.desk import CUSTOMER, open_desk, says, turn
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


def require_anonymous_rows(db):
    with sessions.reading(engines.parse(db)) as connection, sessions.unsealed(connection):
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
            os.environ[sealing.VARIABLE] = key
            file, url = Path(folder, f"sqlite{suffix}.db"), postgres.url(postgres.create())
            for db in (f"sqlite:///{file}", url):
                with mock.patch("socket.gethostname", return_value="example"):
                    fill(db, bool(key))
                require_anonymous_rows(db)
            with closing(sqlite3.connect(file)) as connection:
                connection.execute("VACUUM")  # Closing it then empties the WAL into the file.
            files[file.name] = file.read_bytes()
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
    facts = {"encryption_key": sealing.new_key(), "turns": _TURNS}

    def fill_desk(db, is_encrypted):
        facts["idempotency_keys"] = fill(db, _TURNS["encrypted" if is_encrypted else "plain"])

    keep(HERE / version("counterfoil"), databases(fill_desk, facts["encryption_key"]), facts)


if __name__ == "__main__":
    main()
