"""Checks the arguments that an approver has changed, as if the call had been made with them.

The process that takes the decision does this if it has the effect's code, so that the approver is told at once. The
run does it in any case, before it sends.
"""

from dataclasses import replace
from typing import Any

from counterfoil.core import edit
from counterfoil.core.action import Action, stored_arguments
from counterfoil.core.budget import Overspent
from counterfoil.core.edit import Edit
from counterfoil.core.effect import EffectStatus
from counterfoil.core.errors import CounterfoilError, InvalidInput, Unavailable, describe
from counterfoil.gate.call.checks import Checks
from counterfoil.gate.declare.definition import Definition
from counterfoil.gate.declare.parameters import Given
from counterfoil.store.schema import EffectRecord


def checked(checks: Checks, effect: EffectRecord, asked: Given, arguments: dict[str, Any]) -> tuple[Action, Given]:
    """Return the action that `asked` becomes with the stored `arguments`. Raise `InvalidInput` if it may not."""
    definition, before = checks.definition, effect.first_arguments
    changes = edit.changes(before, arguments)
    if fixed := sorted(changes.keys() - set(definition.editable)):
        raise edit.refused(f"{', '.join(fixed)} can no longer be changed.")
    try:
        given = _with(definition, asked, arguments, changes)
        stored = stored_arguments(given.arguments)
        is_stable = stored_arguments(_with(definition, asked, stored, changes).arguments) == stored
        key = definition.key(given.copy().arguments, stored, checks.loop)
    except InvalidInput as error:
        raise edit.refused(f"The new values are not valid. {error.message}") from None
    edit.require_as_given(changes, stored, before)
    if not is_stable:
        raise edit.refused("Validation alters the new values each time, so nobody could see what would be sent.")
    same = definition.key(asked.copy().arguments, before, checks.loop)
    if (key and key.text) != (same and same.text):
        raise edit.refused("The new values have another key, so they are another action. Reject this one instead.")
    if not checks.allows(given):
        raise edit.refused("The effect's `authorize` does not allow the new values to the run's requester.")
    action = checks.action(key, given, stored)
    if denial := action.denial or checks.denial_now(given):
        raise edit.refused(denial)
    # The call goes on being known by what it asks for, since that is what a replay asks for.
    checked = Edit(effect.id, arguments, action.arguments_digest)
    return replace(action, key=effect.key, arguments_digest=effect.arguments_digest, edit=checked), given


def revised(checks: Checks, effect: EffectRecord, action: Action, given: Given) -> tuple[Action, Given]:
    """Return a call as its effect's editor left it, or as it was asked for along with why the edit cannot stand."""
    if effect.asked is None or effect.status != EffectStatus.PROPOSED:
        return action, given
    try:
        changed, changed_given = checked(checks, effect, given, effect.arguments)
    except Unavailable:
        raise
    except Exception as error:
        return refused(action, given, Edit(effect.id, effect.arguments), error)
    return replace(changed, key=action.key, literal_key=action.literal_key), changed_given


def refused(action: Action, given: Given, change: Edit, error: Exception) -> tuple[Action, Given]:
    return replace(action, edit=Edit(change.effect_id, change.checked, refusal=refusal_of(error).message)), given


def refusal_of(error: Exception) -> CounterfoilError:
    if isinstance(error, CounterfoilError) and error.code == "edit_refused":
        return error
    if isinstance(error, Overspent):
        return edit.refused(str(error.spent))
    return edit.refused(f"The new values could not be checked. {describe(error)}")


def as_sent(definition: Definition, effect: EffectRecord, asked: Given) -> Given:
    """Return the arguments with which an effect was sent, given those that it was asked for with."""
    if effect.asked is None:
        return asked
    return _with(definition, asked, effect.arguments, edit.changes(effect.asked, effect.arguments))


def note_on(effect: EffectRecord, action: Action) -> str | None:
    """Return what a model is told if the effect was sent with other values than it asks for, because of an edit."""
    if effect.asked is None or not effect.attempts or effect.arguments_digest != action.arguments_digest:
        return None
    changed = edit.described(effect.asked, effect.arguments)
    return f"Before {effect.name} was sent, an approver changed {changed}." if changed else None


def _with(definition: Definition, asked: Given, stored: dict[str, Any], changes: dict[str, Any]) -> Given:
    """Take only the changed arguments from JSON, since the others need not come back from it as they were."""
    typed = definition.validate_edit(stored, changes.keys())
    return Given(asked.copy().arguments | typed, asked.injected)
