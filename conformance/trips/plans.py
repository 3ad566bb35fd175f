"""What is going to happen to each trip, apart from the cluster's faults."""

from dataclasses import dataclass
from random import Random

PASSPORT_SECONDS = 5  # The timeout of the wait for a passport.
BANK_SECONDS = 4  # The `within` of a charge.

# For each choice, its options and how often each is dealt.
_DECKS = {
    "hotel": {"free": 18, "full": 1, "no refunds": 1},
    "passport": {"early": 3, "prompt": 3, "doubled": 2, "late": 1, "lost": 1},
    "cards": {("good",): 6, ("bad",): 1, ("bad", "good"): 1},
    "callback": {"early": 1, "prompt": 1, "doubled": 1, "late": 1, "lost": 1},
    "callback_names": {"reference": 2, "key": 1},
    # A lagging one denies a transfer that it has accepted and not yet settled.
    "lookup": {"works": 2, "lags": 1, "is down": 1},
    "ending": {"kept": 6, "undone": 1, "cancelled": 1, "fails": 1},
}


@dataclass(frozen=True)
class Plan:
    trip: str
    hotel: str
    passport: str
    cards: tuple[str, ...]
    """One for each time that the traveller orders the trip."""
    callback: str
    callback_names: str
    lookup: str
    ending: str
    patience: float
    """The seconds after which a traveller who cancels does so."""


def deal(count: int, random: Random) -> list[Plan]:
    """Deal each choice from shuffled decks, so that even a short run meets every option."""

    def dealt(options):
        deck = [option for option, times in options.items() for _ in range(times)]
        return [option for _ in range(0, count, len(deck)) for option in random.sample(deck, len(deck))]

    choices = {name: dealt(options) for name, options in _DECKS.items()}
    return [
        Plan(f"trip-{number}", patience=random.uniform(0, 3), **{name: it[number] for name, it in choices.items()})
        for number in range(count)
    ]
