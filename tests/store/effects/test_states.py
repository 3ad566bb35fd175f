"""The table of an effect's transitions keeps the ledger's promises, whatever code walks it."""

from counterfoil.core.effect import HOLDS_KEY
from counterfoil.core.effect_state import STATUS, TRANSITIONS, Change, State

MOVES = [(before, change, after) for change, moves in TRANSITIONS.items() for before, after in moves.items()]


def test_every_state_can_be_reached_and_only_three_are_final():
    assert {after for _, _, after in MOVES} == set(State) - {State.PROPOSED}
    assert set(State) - {before for before, _, after in MOVES if after != before} == {
        "undone",
        "failed",
        "abandoned",
    }


def test_an_effect_gives_up_its_key_only_when_it_is_known_not_to_have_happened_or_is_undone():
    freeing = {
        change for before, change, after in MOVES if STATUS[before] in HOLDS_KEY and STATUS[after] not in HOLDS_KEY
    }

    assert freeing == {Change.FAIL, Change.FIND_NOT_APPLIED, Change.UNDO}
    assert TRANSITIONS[Change.UNDO] == {"committed": "undone"}
    assert {after for before, _, after in MOVES if before == "committed"} == {"committed", "undone"}


def test_an_effect_whose_approval_is_not_on_record_becomes_a_proposal_before_it_can_be_sent():
    assert {after for before, _, after in MOVES if before == "unapproved"} == {
        *("unapproved", "reproposed", "committed", "failed")
    }
