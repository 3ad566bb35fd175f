"""Writes the databases in `books-0.1.0`. It must run on the source of 0.1.0:

git worktree add ../released 2e81b59
PYTHONPATH=../released/src python -m tests.keeping.released.make_books
"""

import sys

from counterfoil.store import migrations, sealing
from tests.keeping.released.books import as_first_spelled, open_books
from tests.keeping.released.desk import CUSTOMER
from tests.keeping.released.make import HERE, databases, keep


def main():
    if migrations.REVISIONS != ("0001",):
        sys.exit(__doc__)
    facts = {"encryption_key": sealing.new_key()}

    def send(name, key):
        if name == "lost":
            facts["lost_under"] = key
            raise TimeoutError("No answer.")
        return f"{name} by 0.1.0"

    def fill(db, _):
        with open_books(db, send, as_first_spelled) as app:
            app.start({"day": 1}, thread="paid", by=CUSTOMER)
            for day, then in enumerate(("approved", "approved_keyless", "lost"), 2):
                app.start({"day": day, "then": then}, thread=then, by=CUSTOMER)

    keep(HERE / "books-0.1.0", databases(fill, facts["encryption_key"]), facts)


if __name__ == "__main__":
    main()
