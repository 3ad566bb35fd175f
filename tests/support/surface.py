"""All that programs and scripts may rely on, a line for each. Run this module to write it to `tests/public.txt`."""

import dataclasses
import inspect
import re
from enum import EnumType
from functools import cached_property
from pathlib import Path

import pytest
import typer
from fastapi.routing import iter_route_contexts

import counterfoil
from counterfoil import testing
from counterfoil.cli.exits import Code
from counterfoil.cli.program import program
from counterfoil.core.errors import CounterfoilError, Problem
from counterfoil.core.run import Usage
from counterfoil.evals.attempt import Outcome
from counterfoil.gate.current import Current
from counterfoil.policy import frozen
from counterfoil.runtime.environment import PREFIX, Environment
from counterfoil.server.app import routes_for
from counterfoil.server.manifest import Http
from counterfoil.server.websocket import messages
from counterfoil.testing import plugin
from counterfoil.testing.clock import Clock

FILE = Path(__file__).parents[1] / "public.txt"
RECORD = "python -m tests.support.surface"


class _Shown(str):
    __repr__ = str.__str__


def _signature(function):
    """Without annotations, and with only plain defaults, since the others print differently from Python to Python."""

    def bare(parameter):
        default = parameter.default
        is_plain = default is parameter.empty or type(default) in (type(None), bool, int, float, str, tuple)
        return parameter.replace(annotation=parameter.empty, default=default if is_plain else _Shown("..."))

    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([bare(it) for it in parameters if it.name != "self" and it.name[0] != "_"]))


def _is_ours(thing):
    return str(getattr(thing, "__module__", "")).startswith("counterfoil.")


def _class(name, kind):
    ours = [it for it in kind.__mro__ if _is_ours(it) and it.__module__ != frozen.__name__]  # Those only refuse.
    is_made = dataclasses.is_dataclass(kind) or any("__init__" in vars(it) for it in ours)
    yield f"{name}{_signature(kind) if is_made else ''}"
    if issubclass(kind, CounterfoilError):
        yield f"{name}.code = {kind.code}"
        yield f"{name}.__base__ = {kind.__base__.__name__}"
    fields = (
        set() if dataclasses.is_dataclass(kind) else {field for it in ours for field in inspect.get_annotations(it)}
    )
    for member in sorted(it for it in fields.union(*map(vars, ours)) if not it.startswith("_") and it != "code"):
        found = inspect.getattr_static(kind, member, None)
        if member in fields or isinstance(found, property | cached_property):
            yield f"{name}.{member}"
        elif inspect.isroutine(found):
            yield f"{name}.{member}{_signature(getattr(kind, member))}"


def _names(things):
    for name, thing in things.items():
        if isinstance(thing, EnumType):
            yield f"{name} = {' | '.join(it.value for it in thing)}"
        elif inspect.isclass(thing):
            yield from _class(name, thing)
        else:
            yield f"{name}{_signature(thing) if inspect.isfunction(thing) else ''}"


def _exported(module):
    return _names({f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__})


def _of_pytest():
    parser = pytest.Parser(_ispytest=True)
    plugin.pytest_addoption(parser)
    yield from (f"option {option.names()[0]}" for option in parser.getgroup("counterfoil").options)
    fixtures = (name for name, it in vars(plugin).items() if hasattr(it, "_fixture_function_marker"))
    yield from (f"fixture {name}" for name in fixtures if not name.startswith("_"))


def _commands(name, command):
    words = [it.opts[0] if it.param_type_name == "option" else it.metavar.strip("[]") for it in command.params]
    yield " ".join([f"{name}:", *words]).removesuffix(":")
    for word, inner in sorted(getattr(command, "commands", {}).items()):
        yield from _commands(f"{name} {word}", inner)


def _variables():
    fields = {f"{PREFIX}{name.upper()}" for kind in Environment.__subclasses__() for name in kind.model_fields}
    sources = (file.read_text(encoding="utf-8") for file in Path(counterfoil.__file__).parent.rglob("*.py"))
    return sorted(fields.union(*(re.findall(rf'"({PREFIX}[A-Z_]+)"', source) for source in sources)))


def _routes():
    found = iter_route_contexts(routes_for(Http()).routes)
    pairs = {(it.path_format, method) for it in found for method in it.methods or ["WebSocket"]}
    return [f"{method} {path}" for path, method in sorted(pairs)]


def _messages():
    sides = {
        "client": messages.Request.__subclasses__(),
        "server": [*messages.Reply.__subclasses__(), *messages.PUSHED],
    }
    return [f"{side} {kind.model_fields['action'].default}" for side, kinds in sides.items() for kind in kinds]


def text():
    handed_out = Current, Problem, Usage, Outcome, Clock
    sections = {
        "Names": _exported(counterfoil),
        "The test kit": _exported(testing),
        "What is handed out but never imported": _names({kind.__name__: kind for kind in handed_out}),
        "pytest": _of_pytest(),
        "Commands": _commands("counterfoil", typer.main.get_command(program)),
        "Exit codes": (f"exit {code.name.lower()} = {code.value}" for code in Code),
        "Environment variables": _variables(),
        "Routes": _routes(),
        "WebSocket messages": _messages(),
    }
    blocks = ["\n".join([f"# {title}", *lines]) for title, lines in sections.items()]
    return "\n\n".join([f"# What Counterfoil promises to keep. Written by `{RECORD}`.", *blocks]) + "\n"


if __name__ == "__main__":
    FILE.write_text(text(), encoding="utf-8")
