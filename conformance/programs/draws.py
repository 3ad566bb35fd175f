"""What the strategies for loops and for trips share."""

from typing import TypeVar

from hypothesis import strategies as st

T = TypeVar("T")

CALL_POINTS = ("effect.recorded", "effect.sent", "effect.started", "effect.starting")
# Five deaths in a row would fail a run as a crash loop.
KILLS = 3


def one_of(draw: st.DrawFn, *choices: T) -> T:
    """Pick one of the choices. Hypothesis shrinks towards the first, and a repeated one is likelier."""
    return draw(st.sampled_from(choices))
