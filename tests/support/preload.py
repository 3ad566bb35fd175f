"""What the fork server imports once, which would otherwise be most of each test process's time."""

import gc
import os
from importlib import import_module

os.environ.pop("COUNTERFOIL_ENCRYPTION_KEYS", None)  # Of whichever test happens to start the fork server.
for name in (
    *("tests.support.agents", "tests.support.server", "pytest", "psycopg", "alembic.command", "omegaconf", "cel"),
    *("counterfoil.runtime.sync_app", "counterfoil.gate.declare.decorator", "counterfoil.server.process"),
    *(f"counterfoil.server.v1.{name}" for name in ("actions", "details", "lists", "traces")),
    *(f"counterfoil.server.sdk.routes.{name}" for name in ("assistants", "graphs", "store")),
    *(f"counterfoil.cli.{name}" for name in ("program", "output.display")),
    *(f"counterfoil.cli.backends.{name}" for name in ("local", "remote", "workspace")),
    *("sqlalchemy.dialects.sqlite", "sqlalchemy.dialects.postgresql", "rich.status", "langchain.chat_models"),
    *("uvicorn.protocols.http.auto", "uvicorn.protocols.websockets.auto", "jsonschema", "dbos", "structlog"),
):
    import_module(name)
gc.freeze()  # Or a child's first collection would walk, and so copy, all of that.
