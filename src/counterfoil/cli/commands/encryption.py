"""`counterfoil encryption`. These always work on a database."""

import sys
from typing import Any

from counterfoil.cli.exits import if_interrupted
from counterfoil.cli.options import Json, OnDatabase
from counterfoil.cli.output import documents, terminal


def new_key() -> None:
    """Print a new key. It is stored nowhere."""
    from counterfoil.store.encryption import cipher

    print(cipher.new_key())
    print(f"Put it in ${cipher.VARIABLE}, and keep a copy: without it the data cannot be read.", file=sys.stderr)


def status(scope: OnDatabase, as_json: Json = False) -> None:
    """Count the stored values under each key. This needs none of them."""
    from counterfoil.store.encryption import cipher, keyring, rotation

    space = scope.database()
    held = cipher.keys_in_environment()
    with space.database(as_stored=True) as database:
        state, counts = database.read(lambda tx: (keyring.state(tx), rotation.census(tx)))
    current = state.current if state else cipher.NONE
    ids = sorted({current, *counts, *(state.in_use if state else ())}, key=lambda id: (id != current, id))
    rows: list[dict[str, Any]] = [
        {"id": id, "values": counts[id], "current": id == current, "held": id == cipher.NONE or id in held}
        for id in ids
    ]
    if as_json:
        documents.emit(rows)
        return
    yes = {True: "yes", False: "no"}
    cells = ([row["id"], str(row["values"]), yes[row["current"]], yes[row["held"]]] for row in rows)
    terminal.table(("KEY", "VALUES", "WRITES", "HELD HERE"), cells)
    if len(ids) > 1:
        terminal.line("Every process needs each of these until `counterfoil encryption rotate` has finished.")


def rotate(scope: OnDatabase, as_json: Json = False) -> None:
    """Rewrite all that is stored under the first key in $COUNTERFOIL_ENCRYPTION_KEYS. Servers can go on running."""
    from counterfoil.store.encryption import cipher, rotation

    space = scope.database()
    with space.database() as database, if_interrupted("Nothing is lost. Run it again to finish."):
        id, rows = rotation.rotate(database)
    if as_json:
        documents.emit({"key": id, "rows": rows})
        return
    state = "Nothing in it is encrypted" if id == cipher.NONE else f"All of it is under the key {id}"
    terminal.line(f"Rewrote {rows} row{'s' * (rows != 1)} of {space.address}. {state}.")
    terminal.line("It needs no other key now, but its earlier backups do.")
