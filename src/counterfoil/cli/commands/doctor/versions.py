"""Compares Counterfoil's ranges of versions with those installed, and with those that a project declares."""

import os
import shlex
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from counterfoil.cli.commands.doctor.report import Finding
from counterfoil.core import mcp_clash
from counterfoil.runtime.project.manifest import Project

_ADAPTERS = "langchain-mcp-adapters"


def clashes(project: Project) -> Iterator[Finding]:
    us = metadata.distribution("counterfoil")
    ours = {it.name: it for it in _parsed(us.requires or ())}
    yield from _unmet(ours.values(), "Counterfoil", problem=True)
    for extra in us.metadata.get_all("Provides-Extra") or ():
        added = [it for it in _parsed(us.requires or (), extra) if it.name not in ours]
        if all(_installed(it.name) for it in added):  # Or the project merely shares a library with it.
            yield from _unmet(added, f"The `{extra}` extra, if you use it,", problem=False)
    names: set[str] = set()
    for source, requirements in _declared(project):
        if isinstance(requirements, Finding):
            yield requirements
            continue
        names |= {it.name for it in requirements}
        clashing = [it for it in requirements if it.name in ours and not overlap(it, ours[it.name])]
        for it in clashing:
            yield _clash(
                source, it, ours[it.name], f"Allow {_shown(ours[it.name])} there, and run the project's tests."
            )
        # LangGraph's own command is not needed here.
        rest = [it for it in requirements if it not in clashing and it.name != "langgraph-cli"]
        yield from _unmet(rest, source, problem=False)
    for owner, theirs in _needed_by(names):
        if theirs.name in ours and not overlap(theirs, ours[theirs.name]):
            yield _clash(owner, theirs, ours[theirs.name], f"Upgrade {owner.partition(' ')[0]}, or do without it.")
    if _ADAPTERS in names or _installed(_ADAPTERS):
        yield _about_adapters()


def _clash(source: str, theirs: Requirement, ours: Requirement, cure: str) -> Finding:
    message = f"{source} needs {_shown(theirs)}, and Counterfoil needs {_shown(ours)}. No version is both."
    return Finding("version", theirs.name, message, cure, problem=True)


def _unmet(requirements: Iterable[Requirement], who: str, *, problem: bool) -> Iterator[Finding]:
    absent = []
    for it in requirements:
        if (version := _installed(it.name)) is None:
            absent.append(it)
        elif not it.specifier.contains(version, prereleases=True):
            message = f"{who} needs {_shown(it)}, but {version} is installed."
            yield Finding("version", it.name, message, shlex.join(["pip", "install", _shown(it)]), problem)
    if absent:
        names, cure = ", ".join(it.name for it in absent), shlex.join(["pip", "install", *map(_shown, absent)])
        yield Finding("version", names, f"{who} needs what is not installed: {names}.", cure, problem)


def _about_adapters() -> Finding:
    if (sdk := _installed("mcp")) and sdk.major >= 2:
        cure = mcp_clash.TO_KEEP_ADAPTERS.removeprefix(mcp_clash.CLASH).strip()
        return Finding("version", _ADAPTERS, f"{mcp_clash.CLASH} {sdk} is installed.", cure, problem=True)
    cure = "Leave that extra out. For the route /mcp, which needs it, load the servers with counterfoil.mcp_tools."
    return Finding("version", _ADAPTERS, mcp_clash.CLASH, cure)


def _shown(requirement: Requirement) -> str:
    """Return a requirement's name and range. Its URL may hold a password."""
    return requirement.name + ",".join(sorted(map(str, requirement.specifier), reverse=True))


def _installed(name: str) -> Version | None:
    with suppress(metadata.PackageNotFoundError, InvalidVersion):
        return Version(metadata.version(name))
    return None


def overlap(one: Requirement, other: Requirement) -> bool:
    """Return whether some version is in both ranges. If any is, then so is a bound, or one just above a bound."""
    both, candidates = one.specifier & other.specifier, [Version("0")]
    for specifier in both:
        with suppress(InvalidVersion):
            bound = Version(specifier.version.removesuffix(".*"))
            candidates += [bound, Version(f"{bound.base_version}.0.0.1")]
            candidates.append(Version(".".join(map(str, (*bound.release[:-1], bound.release[-1] + 1)))))
    return any(both.contains(it, prereleases=True) for it in candidates)


def _parsed(lines: Iterable[object], extra: str = "") -> Iterator[Requirement]:
    """Yield the requirements that apply to this interpreter. Options, paths and bare URLs name no version."""
    for line in lines:
        with suppress(InvalidRequirement):
            requirement = Requirement(str(line).split(" #")[0].split(" --")[0].strip(" \t\\"))
            requirement.name = canonicalize_name(requirement.name)
            if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
                yield requirement


def _needed_by(names: Iterable[str]) -> Iterator[tuple[str, Requirement]]:
    """Yield what the installed packages of these names need, and what those need in turn, each with its owner."""
    queue, seen = sorted(names), {"counterfoil", *names}
    for name in queue:
        for requirement in _parsed(metadata.requires(name) or ()) if (version := _installed(name)) else ():
            yield f"{name} {version}", requirement
            if requirement.name not in seen:
                seen.add(requirement.name)
                queue.append(requirement.name)


def _declared(project: Project) -> Iterator[tuple[str, list[Requirement] | Finding]]:
    """Yield each file that declares the project's requirements, with those or with why they could not be read."""
    local = [it for it in project.manifest.dependencies if it.startswith(".") or os.path.isdir(project.root / it)]
    yield project.file.name, list(_parsed(it for it in project.manifest.dependencies if it not in local))
    folders = dict.fromkeys(Path(os.path.normpath(project.root / it)) for it in (".", *local))
    for file in (folder / name for folder in folders for name in ("pyproject.toml", "requirements.txt", "setup.py")):
        if os.path.isfile(file):
            name = os.path.relpath(file, project.root)
            try:
                yield name, list(_parsed(_lines_of(file, set())))
            except (OSError, ValueError) as error:
                message = f"The requirements in {name} were not compared: {error}."
                yield (
                    name,
                    Finding("version", name, message, "Install the project beside Counterfoil, and run `pip check`."),
                )


def _lines_of(file: Path, seen: set[Path]) -> Iterator[object]:
    if file.name == "setup.py":
        raise ValueError("it would have to be run")
    text = file.read_text("utf-8-sig")
    if file.suffix == ".toml":
        data = tomllib.loads(text)
        if "dependencies" not in data.get("project", {}) and "poetry" in data.get("tool", {}):
            raise ValueError("they are in Poetry's own form")
        yield from data.get("project", {}).get("dependencies", ())
        return
    seen.add(file.resolve())
    for line in text.splitlines():
        match line.split():
            case ["-r" | "--requirement", name, *_] if (file.parent / name).resolve() not in seen:
                yield from _lines_of(file.parent / name, seen)
            case _:
                yield line
