"""A process that a node or a served tool forks is outside the run."""

import asyncio
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextvars import copy_context

import pytest
from langgraph.config import get_store
from langgraph.func import entrypoint

from counterfoil import App, CounterfoilError, current, govern
from tests.support.agents import model
from tests.support.effects import make_mail
from tests.support.processes import Process

_work = []


def _do(_):
    return _work[-1]()


def in_pool(work):
    """What three forked children make of `work`."""
    multiprocessing.current_process().daemon = False  # A daemon may have no children.
    _work.append(work)
    with ProcessPoolExecutor(3, multiprocessing.get_context("fork")) as pool:
        return list(pool.map(_do, range(3)))


def run_of(db, node, **options):
    def work():
        with App(entrypoint()(lambda _: node()), db, **options) as app:
            run = app.start("go")
        return run.error.code if run.error else run.output, len(run.effects)

    return Process(work).result()


@pytest.mark.parametrize("carries_context", [False, True])
def test_an_effect_in_a_forked_pool_is_refused(db, service, carries_context):
    def node():
        mail, context = make_mail(service), copy_context()
        return in_pool(lambda: context.run(mail, "ann") if carries_context else mail("ann"))

    assert (run_of(db, node), service.count()) == (("outside_run", 0), 0)


def test_so_is_a_write_to_the_runs_store(db):
    assert run_of(db, lambda: in_pool(lambda: get_store().put(("notes",), "a", {}))) == ("outside_run", 0)


def test_a_forked_pool_can_compute_and_the_node_then_sends(db, service):
    def node():
        names = in_pool(lambda: model(current().thread).invoke("Who?").content)
        return [make_mail(service)(name)["number"] for name in names]

    assert run_of(db, node) == ([1, 2, 3], 3)


def test_an_effect_in_a_served_tools_forked_pool_is_refused(sqlite_db, service):
    def work():
        from fastmcp import Client, FastMCP

        server, mail = FastMCP("desk"), make_mail(service)
        govern(server, db=sqlite_db)

        @server.tool
        def mail_all() -> str:
            try:
                return str(in_pool(lambda: mail("ann")))
            except CounterfoilError as error:
                return error.code

        async def call():
            async with Client(server) as client:
                return (await client.call_tool("mail_all")).data

        return asyncio.run(call())

    assert (Process(work).result(), service.count()) == ("outside_run", 0)
