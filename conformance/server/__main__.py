"""Check the server with the SDK's own tests, the JavaScript client and Schemathesis, on both databases."""

import argparse
import sys
import tempfile
from pathlib import Path

from conformance.server import fuzzing, javascript_client, sdk_suite
from tests.support.postgres import Postgres, find_binaries

CHECKS = {"sdk": sdk_suite.check, "javascript": javascript_client.check, "fuzz": fuzzing.check}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m conformance.server", description=__doc__)
    parser.add_argument("--only", choices=CHECKS, help="run one check")
    parser.add_argument("--on", choices=("sqlite", "postgres"), help="use one database")
    parser.add_argument("--short", action="store_true", help="use PostgreSQL only, and fuzz with few examples")
    args = parser.parse_args()
    if find_binaries() is None:
        parser.error("this needs PostgreSQL's initdb and pg_ctl")
    with tempfile.TemporaryDirectory(prefix="counterfoil-server-") as temporary, Postgres() as postgres:
        for name in [args.only] if args.only else CHECKS:
            shared = Path(temporary, name)
            shared.mkdir()
            # PostgreSQL is the one that refuses odd text and large numbers.
            kinds = [args.on] if args.on else ["postgres"] if args.short else ["sqlite", "postgres"]
            for kind in kinds:
                db = postgres.url(postgres.create()) if kind == "postgres" else f"sqlite:///{shared}/counterfoil.db"
                try:
                    print(f"ok  {name} on {kind}: {CHECKS[name](shared, db, args.short)}", flush=True)
                except AssertionError as failure:
                    sys.exit(f"FAILED: {name} on {kind}: {failure}")


if __name__ == "__main__":
    main()
