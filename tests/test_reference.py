"""The reference has all that the code offers, and nothing that it does not."""

import ast
import dataclasses
import re
from enum import EnumType
from functools import cache
from pathlib import Path

import counterfoil
from counterfoil import testing
from counterfoil.cli.exits import Code
from counterfoil.core.effect import Ending
from counterfoil.core.errors import Problem
from counterfoil.core.run import Usage
from counterfoil.core.undo import UNDONE
from counterfoil.gate.declare.business_key import UNSTABLE
from counterfoil.gate.undo.steps import UNAVAILABLE
from counterfoil.runtime.environment import PREFIX, Retention, Tracing
from counterfoil.server.options import Options
from counterfoil.server.sso.settings import SsoSettings
from tests.manual import shell
from tests.manual.pages import rows_of, spans, text_of
from tests.support import surface

SHARED = {"--db", "--url", "--config", "--tenant", "--policy", "--mode", "--json"}
# Codes that are put together, or come from a table.
BUILT = {
    *("budget_KEY", "http_STATUS", "foreign_host", "is_backup", "copy_unfinished", "erased"),
    *("no_user", "no_tenant", "provider_denied", "provider_misconfigured"),
    *(UNSTABLE, UNDONE, UNAVAILABLE),
    *(f"contract_{it}" for it in counterfoil.Outcome if it != "passed"),
    *(it.value for it in Ending),
}
NO_ERRORS = {"error", "check"}  # The root's, which each error replaces, and a flaw's.


@cache
def offered(title):
    return surface.text().partition(f"# {title}\n")[2].partition("\n\n")[0].splitlines()


@cache
def source():
    files = [it for it in Path(counterfoil.__file__).parent.rglob("*.py") if "templates" not in it.parts]
    return [node for file in files for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))]


def subjects(page):
    return [span for row in rows_of(page) for span in spans(row[0])]


def test_python_names_and_signatures():
    actual = {re.sub(r"^counterfoil\.(App\.)?", "", it).replace("*misplaced", "*") for it in offered("Names")}
    calls = {it for it in vars(counterfoil.App) if not it.startswith("_")}
    assert {it.partition("(")[0] for it in subjects("python")} == {*counterfoil.__all__, *calls, "Policy.load"}
    assert {it for it in subjects("python") if "(" in it} - actual == set()


def test_fields_and_statuses():
    listed = {spans(row[0])[0]: spans(row[1]) for row in rows_of("python")}
    for name in counterfoil.__all__:
        kind = getattr(counterfoil, name)
        if isinstance(kind, EnumType):
            assert listed[name] == [" ".join(kind)]
        elif name in ("Run", "Approval", "Effect", "Question", "Event", "Checkpoint", "Erasure"):
            assert listed[name] == [" ".join(it.name for it in dataclasses.fields(kind))]
    for kind in (Usage, Problem):
        assert " ".join(it.name for it in dataclasses.fields(kind)) in spans(text_of("python"))


def test_the_test_kit():
    named = {it.partition("(")[0] for it in spans(text_of("testing").partition("## Reference")[2])}
    assert {*testing.__all__, *(it.split()[1] for it in offered("pytest"))} - named == set()


def test_commands_options_and_exit_codes():
    lines = [it.removeprefix("counterfoil ").partition(": ") for it in offered("Commands")[1:]]
    groups = {name.partition(" ")[0] for name, _, _ in lines if " " in name}
    actual = {name: set(re.findall(r"--[\w-]+", rest)) - SHARED for name, _, rest in lines if name not in groups}
    listed = {
        re.sub(r" [\[A-Z].*", "", command): set(" ".join(spans(row[1])).split())
        for row in rows_of("cli")
        for command in spans(row[0])
        if len(row) == 3 and not command.startswith("--")
    }
    assert listed == actual
    assert {it.split()[0] for it in subjects("cli") if it.startswith("--")} == SHARED
    assert [int(row[0]) for row in rows_of("cli") if row[0].strip().isdigit()] == list(Code)


def test_variables_their_defaults_and_extras(monkeypatch):
    defaults = {spans(row[0])[0]: spans(row[1]) for row in rows_of("settings") if PREFIX in row[0]}
    assert sorted(defaults) == offered("Environment variables")
    assert set(shell.extras()) <= set(subjects("settings"))
    for kind in (Options, SsoSettings, Tracing, Retention):
        for name, field in kind.model_fields.items():
            if stated := "".join(defaults[f"{PREFIX}{name.upper()}"]):
                monkeypatch.setenv(f"{PREFIX}{name.upper()}", stated)
            assert getattr(kind(), name) == field.default, name


def test_routes():
    listed = set()
    for first, second in rows_of("routes"):
        if (under := spans(first)[0]).startswith("/"):
            pairs = (it.partition(" ") for it in spans(second) if it[0].isupper())
            listed |= {f"{method} {under}{rest}" for method, _, rest in pairs}
        else:
            listed |= set(spans(first))
    assert listed == {it for it in offered("Routes") if not it.startswith("HEAD")}


def words_in(node):
    match node:
        case ast.Constant(value=str(text)) if re.fullmatch("[a-z_]+", text):
            yield text
        case ast.IfExp(body=one, orelse=other):
            yield from (*words_in(one), *words_in(other))


@cache
def takers():
    """The names of what may be given a code by position."""
    functions = (it for it in source() if isinstance(it, ast.FunctionDef) and it.name != "__init__")
    texts = (it for it in functions for arg in it.args.args if ast.unparse(arg).startswith("code: str"))
    return {"Problem", "Refused", *(it.name for it in texts)}


def codes_in(node):
    match node:
        case ast.keyword(arg="code", value=value) | ast.Assign(targets=[ast.Name(id="code")], value=value):
            yield from words_in(value)
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=arguments) if name in takers():
            for argument in arguments:
                yield from words_in(argument)


def test_error_codes():
    actual = ({code for node in source() for code in codes_in(node)} - NO_ERRORS) | BUILT
    general = {name: spans(row[1])[0] for row in rows_of("errors") for name in spans(row[0]) if name[0].isupper()}
    assert general == {name: getattr(counterfoil, name).code for name in general}
    assert {*subjects("errors"), *general.values()} - general.keys() == actual


def test_kinds_of_event():
    families = (row for row in rows_of("runs") if "".join(spans(row[0])).endswith("."))
    listed = {spans(row[0])[0] + kind for row in families for kind in spans(row[1])}
    calls = (it for it in source() if isinstance(it, ast.Call) and getattr(it.func, "attr", "") == "emit")
    emitted = {it.value for call in calls for it in call.args if isinstance(it, ast.Constant) and it.value}
    assert "run.accepted" in emitted
    assert emitted - listed - set(spans(text_of("runs"))) == set()  # Some belong to no family.
