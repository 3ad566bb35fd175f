"""What the tests of timers and signals share."""

from langgraph.func import entrypoint

from counterfoil import Principal, TimedOut, wait_for

BANK = Principal("bank", roles={"service"})
HOUR, DAY = 3600, 86400


def process(work):
    """An `@entrypoint` that runs a function of no arguments."""

    @entrypoint()
    def order(_):
        return work()

    return order


def async_process(work):
    @entrypoint()
    async def order(_):
        return await work()

    return order


def or_late(name, **options):
    try:
        return wait_for(name, **options)
    except TimedOut:
        return "late"


def lengths(run):
    """The seconds from the beginning of each wait to its deadline."""
    return sorted(round((wait.until - wait.created_at).total_seconds()) for wait in run.waits)


def count(app, run, kind):
    return sum(event.kind == kind for event in app.events(run.thread))
