"""Measure semantic search at 100,000 memories, against LangGraph's stores and against itself at 10,000."""

import sys
from collections.abc import Callable
from functools import partial
from itertools import count

import psycopg
from langgraph.store.base import BaseStore

from benchmarks import command
from benchmarks.command import Bench
from benchmarks.memory import stores
from benchmarks.report import Result, require, show
from benchmarks.sampling import interleaved, timed
from tests.support.postgres import Postgres, pgvector_binaries

_KEYS = count()
_QUERY = "What does this user like?"
_WORK: dict[str, Callable[[BaseStore], object]] = {
    "A search of all {}": lambda store: store.search(("users",), query=_QUERY),
    "The same of {}, filtered to a tenth": lambda store: store.search(("users",), query=_QUERY, filter={"kind": 3}),
    "A search of one user's 100 among {}": lambda store: store.search(("users", "7"), query=_QUERY),
    "A `put` beside {}": lambda store: store.put(("new",), str(next(_KEYS)), {"text": "Allergic to peanuts."}),
}


def _postgres(bench: Bench) -> tuple[Postgres, bool]:
    binaries = bench.enter_context(pgvector_binaries(may_install=True))
    server = bench.enter_context(Postgres(binaries))
    server.execute("CREATE ROLE plain LOGIN")  # It may not create the extension.
    with psycopg.connect(server.url()) as connection:
        offered = connection.execute("SELECT default_version FROM pg_available_extensions WHERE name = 'vector'")
        bench.versions.append(f"PostgreSQL {connection.info.parameter_status('server_version').split()[0]}")
        bench.versions += [f"pgvector {version}" for [version] in offered]
    if binaries is None:
        print("No pgvector was found, so its rows are left out. Install it or micromamba, or set PGVECTOR_BIN.")
    return server, binaries is not None


async def _milliseconds(work: Callable[[BaseStore], object], store: BaseStore) -> float:
    async def call() -> None:
        work(store)

    return (await timed(call()))[1].wall


async def measure(bench: Bench) -> list[Result]:
    server, has_pgvector = _postgres(bench)

    def file() -> str:
        return f"sqlite:///{bench.folder}/{next(_KEYS)}.db"

    def without_pgvector() -> str:
        server.execute(f"ALTER DATABASE {(name := server.create())} OWNER TO plain")
        return server.url(name).replace("test@", "plain@")

    def with_pgvector() -> str:
        return server.url(server.create())

    few, many = (10, 100) if bench.short else (100, 1000)
    peers = {"`InMemoryStore`": stores.in_memory(many)}
    kinds = {"SQLite": (file, False), "SQLite, encrypted": (file, True)}
    kinds |= {"PostgreSQL": (without_pgvector, False), "PostgreSQL, encrypted": (without_pgvector, True)}
    if has_pgvector:
        peers["`PostgresStore`"] = stores.on_postgres(bench, with_pgvector(), many)
        kinds["PostgreSQL with pgvector"] = with_pgvector, False
    subjects = dict(peers)
    small, large = (f"{users * stores.EACH:,}" for users in (few, many))
    for kind, (url, is_encrypted) in kinds.items():
        subjects[kind] = stores.ours(bench, url(), many, is_encrypted=is_encrypted)
        subjects[f"{kind} at {small}"] = stores.ours(bench, url(), few, is_encrypted=is_encrypted)
    server.execute("CHECKPOINT")

    results = []
    for name, work in _WORK.items():
        answers = [[round(item.score, 3) for item in work(store) or ()] for store in subjects.values()]  # And warm up.
        require(answers, answers[:1] * len(answers))
        rounds = 3 if bench.short else 5 if "all" in name or "same" in name else 15
        medians = show(f"{name.format(large)}, ms", await interleaved(subjects, partial(_milliseconds, work), rounds))
        for kind in kinds:
            others = {it: medians[it] for it in peers if "InMemory" in it or kind.startswith("PostgreSQL")}
            others[f"at {small}"] = medians[f"{kind} at {small}"]
            results += [
                Result(f"{name.format(large)}, {kind}", "ms", medians[kind], *other) for other in others.items()
            ]
    return results


if __name__ == "__main__":
    sys.exit(command.main("benchmarks.memory", __doc__, {"search": measure}))
