"""The `policy` commands and their options."""

from typing import Annotated

from typer import Argument, Option

from counterfoil.cli.exits import Code
from counterfoil.cli.options import Anywhere, Config, InTenant, Json, Mode, Scope
from counterfoil.cli.output import documents, terminal
from counterfoil.core.errors import InvalidInput

_IN_FORCE = "By default the policy file in force."


def check(
    file: Annotated[str | None, Argument(metavar="FILE", help=_IN_FORCE)] = None,
    mode: Annotated[str | None, Option(metavar="NAME", help="Only this mode. By default all.")] = None,
    config: Config = None,
    as_json: Json = False,
) -> Code:
    """Find the problems in a policy file, and rules that do not fit the project's effects."""
    from counterfoil.cli.commands.policy import checks, sources

    space = Scope(config=config).workspace()
    report = checks.check(space, sources.required_path(space, file), mode)
    if as_json:
        documents.emit(documents.plain(report))
    else:
        checks.draw(report)
    return Code.BAD_INPUT if report.problems else Code.DONE


def show(
    source: Annotated[
        str | None, Argument(metavar="FILE|HASH", help=f"A file, or the start of a run's policy hash. {_IN_FORCE}")
    ] = None,
    mode: Mode = None,
    *,
    scope: Anywhere,
    as_json: Json = False,
) -> None:
    """Print a policy as it is resolved, with its hash."""
    from counterfoil.cli.commands.policy import outline, sources

    [found] = sources.read([source], [mode], scope)
    if as_json:
        documents.emit({**found.document(), "policy": found.data})
        return
    terminal.line((f"# {found.title(whole=True)}", "dim"))
    for text in outline.lines(found.data):
        terminal.line(text)


def diff(
    old: Annotated[
        str | None, Argument(metavar="OLD", help=f"A file, or the start of a run's policy hash. {_IN_FORCE}")
    ] = None,
    new: Annotated[str | None, Argument(metavar="NEW", help="The same, for the other side.")] = None,
    modes: Annotated[
        list[str] | None,
        Option("--mode", metavar="NAME", help="Once for both sides, or twice: the old mode, then the new."),
    ] = None,
    *,
    scope: Anywhere,
    as_json: Json = False,
) -> None:
    """Compare two files, two modes of one file, or a run's policy with a file."""
    from counterfoil.cli.commands.policy import differences, sources

    modes = modes or []
    if len(modes) > 2 or (old is None and len(modes) < 2):
        raise InvalidInput(
            "Say which two to compare, as in `policy diff old.yaml new.yaml`, `policy diff HASH`, "
            "or `policy diff --mode strict --mode lenient`."
        )
    names = [old, old if new is None and len(modes) == 2 else new]
    wanted: list[str | None] = [modes[0], modes[-1]] if modes else [None, None]
    if len(modes) == 1 and not all(map(sources.is_hash, names)):  # Then it is meant for the side that is a file.
        wanted = [None if sources.is_hash(name) else modes[0] for name in names]
    before, after = sources.read(names, wanted, scope)
    changes = list(differences.between(before.data, after.data))
    if as_json:
        documents.emit({"old": before.document(), "new": after.document(), "changes": documents.plain(changes)})
    else:
        differences.draw(before, after, changes)


def try_file(
    file: Annotated[str | None, Argument(metavar="FILE", help=_IN_FORCE)] = None,
    mode: Mode = None,
    only_changed: Annotated[bool, Option("--changed", help="List only those that it would decide otherwise.")] = False,
    *,
    scope: InTenant,
    as_json: Json = False,
) -> None:
    """Show how a file would have decided the effects in the ledger. Nothing is changed."""
    from counterfoil.cli.commands.policy import replay, replay_report, sources

    space = scope.database()
    tried = space.policy_at(sources.required_path(space, file), mode)
    policy, report = tried.current(), replay_report.emit if as_json else replay_report.draw
    with replay.held(space, policy) as cases:
        report(sources.Found(policy._pinned, tried.path), cases, only_changed=only_changed)
