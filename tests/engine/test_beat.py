from types import SimpleNamespace

import pytest

from counterfoil.core import beat

TIMES = [1000 + n / 37 for n in range(37)]


@pytest.mark.parametrize("seconds", [0.25, 0.5, 5])
def test_rests_are_about_as_long_as_asked_and_end_whole_beats_apart(monkeypatch, seconds):
    monkeypatch.setattr(beat, "time", SimpleNamespace(monotonic=iter(TIMES).__next__))

    rests = [beat.about(seconds) for _ in TIMES]

    assert rests == pytest.approx([seconds] * len(TIMES), abs=0.126)
    beats = [(now + rest - TIMES[0] - rests[0]) / 0.25 for now, rest in zip(TIMES, rests, strict=True)]
    assert beats == pytest.approx([round(it) for it in beats], abs=1e-6)
