"""Reading the operator's channels from the environment and the notice file.

An address holds a secret, and a mistake may put one anywhere in the file. So an error names a place, and quotes only
what is a plain word.
"""

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import astuple, dataclass, field
from functools import cached_property
from pathlib import Path

import yaml

from counterfoil.core.errors import InvalidInput
from counterfoil.core.notice import EVERY, NoticeKind, Route
from counterfoil.core.principal import LOCAL
from counterfoil.core.values import digest, typed_seconds
from counterfoil.policy.sections import suggestion
from counterfoil.server.notices import services
from counterfoil.server.options import Options

URLS, FILE = "$COUNTERFOIL_NOTICE_URLS", "$COUNTERFOIL_NOTICE_FILE"
# One tenant's summaries must not reach another's people because a line was left out.
_USUAL = Route(tenants=[LOCAL.tenant], roles=[EVERY], kinds=[EVERY], remind=3600.0)
_KEYS = ("to", "tenants", "roles", "kinds", "remind", "arguments")
_NAME = re.compile(r"\w[\w .-]{0,39}")
# A comma alone parts nothing, since a mail address lists its recipients with commas.
_BEFORE_ADDRESS = re.compile(r"[\s,;]+(?=[a-z0-9]+://)", re.IGNORECASE)
_VARIABLE = re.compile(r"\$\{(?:oc\.env:)?(\w+)\}")
_LARGEST_FILE = 1 << 20
_SHAPE = "Give each channel a name, and under it `to` with its address."
_BAD_ADDRESS = (
    "is not an address that Apprise can use, or names a recipient that it cannot. Mail needs its server, as in "
    "mailtos://USER:PASSWORD@example.com?smtp=mail.example.com&to=team@example.com. Other forms are at "
    "https://appriseit.com/services/. Percent-encode any / @ # or ? in a password."
)


@dataclass(frozen=True)
class Channel:
    name: str
    service: str
    address: str = field(repr=False)
    route: Route = _USUAL
    has_arguments: bool = False

    @cached_property
    def id(self) -> str:
        """Its id in the database. A mended address keeps it, and so what is unsent. Another route does not."""
        return digest(self.name, astuple(self.route), self.has_arguments)[:32]


class _Bad(Exception):
    def __init__(self, node: yaml.Node, why: str) -> None:
        self.line, self.why = node.start_mark.line + 1, why


def load(options: Options, root: Path) -> list[Channel]:
    """Return the channels, or raise `InvalidInput`. The file's path is relative to `root`."""
    listed = list(_listed(options.notice_urls.get_secret_value().strip(" \t\r\n,;") if options.notice_urls else "none"))
    channels = listed + (_of_file(root / options.notice_file.expanduser(), listed) if options.notice_file else [])
    if channels and options.public_url is None:
        raise _unusable("Notices need $COUNTERFOIL_PUBLIC_URL, the server's address as people reach it, for links.")
    return channels


def _unusable(why: str) -> InvalidInput:
    return InvalidInput(why, code="bad_notices")


def _listed(text: str) -> Iterator[Channel]:
    seen: Counter[str] = Counter()
    for number, address in enumerate([] if text == "none" else _BEFORE_ADDRESS.split(text), 1):
        if (service := services.service_of(address)) is None:
            raise _unusable(f"Address {number} of {URLS} {_BAD_ADDRESS}")
        seen[service] += 1
        yield Channel(service if seen[service] == 1 else f"{service}-{seen[service]}", service, address)


def _of_file(path: Path, listed: list[Channel]) -> list[Channel]:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise _unusable(f"The file that {FILE} names cannot be read: {error.strerror}.") from None
    if len(data) > _LARGEST_FILE:
        raise _unusable(f"{path} is larger than 1 MB, so it is no notice file.")
    try:
        # Nodes are text as it was typed, so the tenants `no` and `007` keep their names.
        if (document := yaml.compose(data, yaml.BaseLoader)) is None:
            raise _unusable(f"{path} is empty. {_SHAPE}")
        return [_channel(name, node, listed) for name, node in _entries(document).items()]
    except _Bad as bad:
        raise _unusable(f"{path}, line {bad.line}: {bad.why}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise _unusable(
            f'{path}{line}: It is not valid YAML. Indent with spaces, and quote addresses and "*".'
        ) from None
    except yaml.YAMLError:
        raise _unusable(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise _unusable(f"{path} is nested too deeply. {_SHAPE}") from None


def _entries(node: yaml.Node, known: tuple[str, ...] = ()) -> dict[str, yaml.Node]:
    if not isinstance(node, yaml.MappingNode):
        raise _Bad(node, _SHAPE)
    found: dict[str, yaml.Node] = {}
    for key, value in node.value:
        if not _NAME.fullmatch(name := _text(key)):
            raise _Bad(key, f"A name must be up to 40 letters, digits, spaces, dots or dashes. {_SHAPE}")
        if name in found:
            raise _Bad(key, f"{name!r} comes twice.")
        if known and name not in known:
            raise _Bad(key, f"There is no key {name!r}. {suggestion(name, known)}")
        found[name] = value
    return found


def _channel(name: str, node: yaml.Node, listed: list[Channel]) -> Channel:
    given = _entries(node, _KEYS)
    if any(it.name == name for it in listed):
        raise _Bad(node, f"An address of {URLS} has the name {name!r}. Give this channel another.")
    if "to" not in given:
        raise _Bad(node, f"The channel {name!r} needs `to`, with its address.")
    address = _filled(to := given["to"])
    if _BEFORE_ADDRESS.search(address):
        raise _Bad(to, "`to` takes one address. Give each its own channel.")
    if (service := services.service_of(address)) is None:
        raise _Bad(to, f"`to` of {name!r} {_BAD_ADDRESS}")
    lists = {key: _names(given[key]) if key in given else getattr(_USUAL, key) for key in ("tenants", "roles", "kinds")}
    if unknown := sorted({*lists["kinds"]} - {EVERY, *NoticeKind}):
        raise _Bad(given["kinds"], f"There is no such kind. {suggestion(unknown[0], [it.value for it in NoticeKind])}")
    route = Route(**lists, remind=_duration(given["remind"]) if "remind" in given else _USUAL.remind)
    return Channel(name, service, address, route, "arguments" in given and _is_true(given["arguments"]))


def _text(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode) or not node.value.strip():
        raise _Bad(node, "One value is needed here.")
    return str(node.value.strip())


def _filled(node: yaml.Node) -> str:
    def value(variable: re.Match[str]) -> str:
        if not (found := os.environ.get(variable[1], "").strip()):
            raise _Bad(node, f"The variable {variable[1]} is not set.")
        return found

    return _VARIABLE.sub(value, _text(node))


def _names(node: yaml.Node) -> list[str]:
    names = map(_filled, node.value) if isinstance(node, yaml.SequenceNode) else _filled(node).split(",")
    found = sorted({it.strip() for it in names} - {""})
    if not found or any("://" in it or (EVERY in it and it != EVERY) for it in found):
        raise _Bad(node, f'List whole names here, or write "{EVERY}" for all.')
    return found


def _duration(node: yaml.Node) -> float:
    with suppress(ValueError):
        if (text := _text(node))[-1].isalpha():  # Someone who types 30 means minutes, not seconds.
            return typed_seconds(text)
    raise _Bad(node, "`remind` must be a duration with a unit, such as 30m or 2h. For none, leave it out of `kinds`.")


def _is_true(node: yaml.Node) -> bool:
    if (answer := yaml.SafeLoader.bool_values.get(_text(node).lower())) is None:
        raise _Bad(node, "`arguments` must be true or false.")
    return bool(answer)
