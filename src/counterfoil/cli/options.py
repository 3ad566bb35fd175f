"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from counterfoil.core import limits

Db = Annotated[
    str | None,
    Option(
        "--db",
        metavar="URL",
        help="SQLite or PostgreSQL. By default $COUNTERFOIL_DB, or counterfoil.db beside langgraph.json.",
    ),
]
Config = Annotated[
    Path | None,
    Option("--config", metavar="PATH", help="The project's langgraph.json. By default the nearest, here or above."),
]
Url = Annotated[
    str | None,
    Option(
        "--url",
        metavar="URL",
        help="Act through this server, with the key in $COUNTERFOIL_API_KEY. By default $COUNTERFOIL_URL.",
    ),
]
Tenant = Annotated[str | None, Option("--tenant", metavar="NAME", help="The tenant to act in, on a database.")]
PolicyPath = Annotated[
    str | None,
    Option("--policy", metavar="PATH", help="The policy file. By default $COUNTERFOIL_POLICY, or langgraph.json's."),
]
Mode = Annotated[
    str | None,
    Option(
        "--mode",
        metavar="NAME",
        help="The policy's mode. By default $COUNTERFOIL_MODE, langgraph.json's, or the file's own.",
    ),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]

Graph = Annotated[str | None, Option("--graph", metavar="NAME", help="Which graph, if the project has several.")]
Reason = Annotated[str | None, Option("--reason", metavar="TEXT", help="Why. It is kept on record.")]
Limit = Annotated[int, Option("--limit", metavar="N", min=1, max=limits.PAGE, help="At most this many, newest first.")]
OfThread = Annotated[str | None, Option("--thread", metavar="NAME", help="Only those of this thread.")]

RunId = Annotated[str, Argument(metavar="RUN", help="The run's id, or the start of it.")]
ApprovalId = Annotated[str, Argument(metavar="APPROVAL", help="The approval's id, or the start of it.")]
Thread = Annotated[str, Argument(metavar="THREAD", help="The thread's name.")]
