"""A database, an API process and workers, around a graph whose model takes as long as it is told to."""

import itertools
import time
from contextlib import ExitStack, closing
from pathlib import Path

import psycopg
from langchain.agents import create_agent
from langchain_core.messages import AIMessage

from counterfoil import effect
from counterfoil.store.db import engines
from counterfoil.store.db.database import Database
from counterfoil.testing import ScriptedModel
from tests.support.postgres import Postgres
from tests.support.server import Server, Worker


def graph():
    @effect(key=None, approve=True)
    def refund(order: str) -> str:
        """Refund an order."""
        return "Refunded."

    @effect(key=None)
    def notify(order: str) -> str:
        """Tell the customer."""
        return "Sent."

    def script(messages):
        """Given seconds, it takes that long and says when it was called. Given "refund", it does the whole job."""
        if messages[0].text != "refund":
            called = time.time()
            time.sleep(float(messages[0].text))
            return str(called)
        name = {1: "refund", 3: "notify"}.get(len(messages))
        return AIMessage("", tool_calls=[{"id": name, "name": name, "args": {"order": "A1"}}]) if name else "Done"

    return create_agent(ScriptedModel(script=script), [refund, notify])


def said(text: object) -> dict[str, object]:
    return {"messages": [str(text)]}


class Rig(ExitStack):
    _numbers = itertools.count()

    def __init__(self, postgres: Postgres, folder: Path) -> None:
        super().__init__()
        self.db, self._folder = postgres.url(postgres.create()), folder
        self.store = self.enter_context(closing(Database(engines.parse(self.db), 10)))
        self._connection = self.enter_context(psycopg.connect(self.db, autocommit=True))

    def api(self):
        return self._start(Server, "--no-worker").http()

    def worker(self, *arguments: str, **options) -> Worker:
        return self._start(Worker, *arguments, **options)

    def _start(self, kind, *arguments, **options):
        folder, env = self._folder / str(next(self._numbers)), {"COUNTERFOIL_LEASE": "10"}
        return self.enter_context(kind(folder, self.db, graph, arguments=arguments, env=env, **options))

    def sql(self, statement: str, *parameters: object) -> tuple:
        cursor = self._connection.execute(statement, parameters or None)
        return cursor.fetchone() if cursor.description else ()
