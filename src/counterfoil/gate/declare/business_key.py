"""Works out a call's business key from its arguments, and refuses a key that a second process would not get too."""

import dis
import inspect
import json
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from counterfoil.core import keys, limits
from counterfoil.core.errors import CounterfoilError, InvalidInput
from counterfoil.core.keys import Key
from counterfoil.core.values import as_json

Spell = Callable[[Mapping[str, Any]], Any]

UNSTABLE = "unstable_key"
CURE = 'Make it of ids, numbers, dates or other plain data, as in key="{order.id}" or key=lambda a, b: (a, b).'
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+>")


def key_of(spell: Spell, arguments: Mapping[str, Any], stored: Mapping[str, Any]) -> Key:
    """Return the key that `spell`, a template or a function, gives for these arguments and for any equal ones."""
    steady = keys.canonical(arguments)
    is_respelled = repr(steady) != repr(dict(sorted(arguments.items())))
    value = given = spell(arguments)
    literal = _text(given)
    if is_respelled:
        value = spell(keys.canonical(steady))
    for name in [name for name, argument in steady.items() if keys.has_zone(argument)]:
        # A key that reads the minute names an instant. One that reads only the day or the hour means the local one.
        key_with = partial(_key_with, spell, steady, name)
        if key_with(keys.a_minute_off(steady[name])) != key_with(steady[name]):
            steady[name] = keys.in_utc(steady[name])
            value = spell(keys.canonical(steady))
    text = _text(keys.canonical_result(value))
    if value is None or not 0 < len(text) <= limits.KEY_LENGTH:
        raise InvalidInput(f"The key must be 1 to {limits.KEY_LENGTH} characters long, and cannot be None.")
    if any(address not in json.dumps(stored) for address in _ADDRESS.findall(text)):
        raise CounterfoilError(f"Its key {text!r:.120} holds an address in memory. {CURE}", code=UNSTABLE)
    return Key(text, literal)


def _key_with(spell: Spell, arguments: Mapping[str, Any], name: str, value: Any) -> str:
    return _text(spell(keys.canonical({**arguments, name: value})))


def _text(value: Any) -> str:
    try:
        data = as_json(value, "The key", limits.ARGUMENT_BYTES)
    except InvalidInput as error:
        if error.code != "unstorable":
            raise
        raise CounterfoilError(f"{error.message.partition('. ')[0]}. {CURE}", code=UNSTABLE) from None
    return data if isinstance(data, str) else json.dumps(data, sort_keys=True)


def require_steady(function: object, effect: str) -> None:
    """Refuse a key's function that calls `hash()` or `id()`, whose answers differ from one process to the next."""
    if not inspect.isfunction(function):
        return
    used = {step.argval for step in dis.get_instructions(function) if step.opname == "LOAD_GLOBAL"}
    for name in sorted(used & {"hash", "id"} - function.__globals__.keys()):
        raise InvalidInput(
            f"The key of the effect {effect!r} calls {name}(), which gives another number in each process. {CURE}",
            code=UNSTABLE,
        )
