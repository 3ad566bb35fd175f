"""Using the pgvector extension where PostgreSQL has it.

No table depends on it: queries cast a plain `real[]`. So it can be added or dropped at any time, and a database moves
freely between servers with and without it.
"""

from sqlalchemy import ColumnElement, Double, text
from sqlalchemy.exc import DBAPIError

from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Tx

MOST_DIMS = 16_000

_OFFERED = text("SELECT 1 FROM pg_available_extensions WHERE name = 'vector' AND installed_version IS NULL")
_SCHEMA = text(
    """SELECT CAST(CAST(extnamespace AS regnamespace) AS text) FROM pg_extension
    WHERE extname = 'vector' AND has_schema_privilege(extnamespace, 'USAGE') AND (
        SELECT bool_and(has_function_privilege(oid, 'EXECUTE')) FROM pg_proc
        WHERE pronamespace = extnamespace AND proname IN ('inner_product', 'array_to_vector', 'vector'))"""
)
_NO_JIT = Prepared(text("SET LOCAL jit = off"))


def _could_help(tx: Tx) -> bool:
    """Return whether this is PostgreSQL, and it can read the vectors that are being written."""
    return tx.connection.dialect.name == "postgresql" and tx.encryption.writer is None


def enable(tx: Tx) -> None:
    """Create the extension, if the server offers it and this role may."""
    if _could_help(tx):
        try:
            with tx.connection.begin_nested():
                if tx.first(_OFFERED):
                    tx.execute(text("CREATE EXTENSION IF NOT EXISTS vector"))
        except DBAPIError as error:
            if error.connection_invalidated:
                raise


def schema_of(tx: Tx) -> str | None:
    """Return the quoted name of the extension's schema, or None if the extension cannot be used."""
    row = tx.first(_SCHEMA) if _could_help(tx) else None
    return None if row is None else str(row[0])


def best_product(tx: Tx, schema: str, column: str, query: list[float]) -> ColumnElement[float]:
    """Return SQL for the highest dot product of the query with the vectors that lie end to end in a column."""
    tx.execute(_NO_JIT)  # The planner overrates the second branch, and compiling would take longer than the search.
    dims = len(query)

    def product(array: str) -> str:
        return f"{schema}.inner_product(CAST({array} AS {schema}.vector), (SELECT CAST(:query AS {schema}.vector)))"

    each = product(f"{column}[i : i + {dims - 1}]")
    sql = f"""SELECT CASE cardinality({column}) WHEN {dims} THEN {product(column)}
        ELSE (SELECT max({each}) FROM generate_series(1, cardinality({column}), {dims}) AS i) END"""
    return text(sql).bindparams(query=str(query)).columns(score=Double).scalar_subquery()
