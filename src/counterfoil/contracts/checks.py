"""Business checks, for the rules that a schema cannot express."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from counterfoil.contracts.replies import is_message
from counterfoil.contracts.verdict import Flaw
from counterfoil.core import limits
from counterfoil.core.errors import InvalidInput

_OFFERED = ("input", "policy")
_USER_ROLES = ("user", "human")
_OTHER_ROLES = ("assistant", "ai", "system", "developer", "tool")


class Check:
    """A function of the validated value, which is also given `input` and `policy` if it names them."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.name = function, getattr(function, "__name__", "check").strip("<>")
        if not callable(function) or inspect.iscoroutinefunction(function):
            raise InvalidInput(f"A check must be a plain function, not async. Got {function!r:.80}.")
        signature = inspect.signature(function)
        self.wants = [name for name in list(signature.parameters)[1:] if name in _OFFERED]
        try:
            signature.bind(None, **dict.fromkeys(self.wants))
        except TypeError as error:
            raise InvalidInput(
                f"The check {self.name!r} must take the value, and after it may take `input` and `policy`: {error}."
            ) from None

    def flaws(self, value: Any, **offered: Any) -> list[Flaw]:
        try:
            found = self.function(value, **{name: offered[name] for name in self.wants})
            found = list(found) if isinstance(found, Iterable) and not isinstance(found, str) else [found]
        except (ValueError, AssertionError) as error:  # As in a Pydantic validator. Any other is a bug in the check.
            found = [str(error) or False]
        return [self._flaw(each) for each in found if each is not None and each is not True]

    def _flaw(self, found: Any) -> Flaw:
        if isinstance(found, Flaw):
            return found
        if found is False or found == "":
            found = (inspect.isfunction(self.function) and self.function.__doc__) or f"It fails {self.name!r}."
        if not isinstance(found, str):
            raise InvalidInput(
                f"The check {self.name!r} gave a {type(found).__name__}. Return a bool, None, a message or a Flaw."
            )
        return Flaw("", found.strip(), self.name)


def quoted(*fields: str) -> Callable[..., Iterator[Flaw]]:
    """Return a check that each of these fields is a quotation from the input. Only white space may differ.

    A field may be nested, as in `claims.evidence`, and lists on the way are checked item by item.

    Of a conversation only the user's messages count, so that a model cannot quote itself.
    """
    if not fields or not all(isinstance(field, str) and field for field in fields):
        raise InvalidInput('quoted() takes the names of fields, as in quoted("evidence").')

    def quoted(value: BaseModel, input: Any) -> Iterator[Flaw]:
        sources = [_squeezed(text) for text in _texts(input, 0)]
        for field in fields:
            for path, found in _found_at(value, field.split("."), ()):
                quotation = _squeezed(str(found))
                if not sources:
                    yield Flaw(path, "The gate was given no input to check this against.", "no_input")
                elif not quotation or not any(quotation in source for source in sources):
                    yield Flaw(path, "Must be a quotation from the input, copied exactly.", "not_quoted")

    return quoted


def _squeezed(text: str) -> str:
    return " ".join(text.split())


def _found_at(value: Any, steps: list[str], path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    if value is None:  # Whether it may be left out is the schema's to say.
        return
    if isinstance(value, list | tuple | set | frozenset):
        for index, item in enumerate(value):
            yield from _found_at(item, steps, (*path, str(index)))
    elif steps:
        inner = value.get(steps[0]) if isinstance(value, Mapping) else getattr(value, steps[0])
        yield from _found_at(inner, steps[1:], (*path, steps[0]))
    else:
        yield ".".join(path), value


def _texts(input: Any, depth: int) -> Iterator[str]:
    """Yield the input's texts. Of a conversation only the user's count, so that a model cannot quote itself."""
    if isinstance(input, str):
        yield input
    elif depth > limits.DEPTH:
        return
    elif is_message(input):
        # `lc_source` marks what middleware wrote in the user's place, such as a summary.
        if input.type == "human" and "lc_source" not in input.additional_kwargs:
            yield str(input.text)
    elif isinstance(input, Mapping) and input.get("role") in (*_USER_ROLES, *_OTHER_ROLES):
        if input["role"] in _USER_ROLES:
            content = input.get("content")
            blocks = content if isinstance(content, list) else [content]
            yield from _texts([b.get("text") if isinstance(b, Mapping) else b for b in blocks], depth + 1)
    elif isinstance(input, list | tuple) and len(input) == 2 and input[0] in (*_USER_ROLES, *_OTHER_ROLES):
        yield from _texts({"role": input[0], "content": input[1]}, depth + 1)
    elif isinstance(input, list | tuple | Mapping | BaseModel):
        for part in input if isinstance(input, list | tuple) else dict(input).values():
            yield from _texts(part, depth + 1)
