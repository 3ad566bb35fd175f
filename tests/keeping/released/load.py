"""Unpacking a kept database for a test."""

import json
import lzma

from counterfoil.store.db import engines
from counterfoil.store.encryption import cipher

DATABASES = ["sqlite.db", "sqlite-encrypted.db", "postgres.sql", "postgres-encrypted.sql"]
LONG_AFTER = 30 * 365 * 86400


def unpacked(kept, name, folder):
    (folder / name).write_bytes(lzma.decompress((kept / f"{name}.xz").read_bytes()))
    return folder / name


def loaded(request, kept, name):
    """Return the URL of a copy of the database, and the facts about it. Its key is put in the environment."""
    monkeypatch, facts = request.getfixturevalue("monkeypatch"), json.loads((kept / "facts.json").read_text())
    file = unpacked(kept, name, request.getfixturevalue("tmp_path"))
    monkeypatch.setenv(cipher.VARIABLE, facts["encryption_key"] if "encrypted" in name else "")
    if file.suffix == ".db":
        monkeypatch.setattr(engines.clock_offset, "seconds", LONG_AFTER)  # So that what would lapse fails today.
        return f"sqlite:///{file}", facts
    postgres = request.getfixturevalue("postgres")
    database = postgres.create()
    request.addfinalizer(lambda: postgres.drop(database))
    postgres.execute(file.read_text("utf-8"), database)
    return postgres.url(database), facts
