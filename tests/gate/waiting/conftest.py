import pytest


@pytest.fixture
def later(clock):
    """Moves the clock on, and gives the run as `recover` leaves it."""

    def later(app, run, by):
        clock.advance(by)
        app.recover()
        return app.run(run.id)

    return later
