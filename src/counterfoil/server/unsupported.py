"""The settings of LangGraph's server that this one does not follow: keys of `langgraph.json`, and variables.

One that would change results, or lift a guard, stops the server. One that only leaves a feature out gets a warning.
"""

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from pydantic import BaseModel

from counterfoil.core import limits
from counterfoil.store.encryption.cipher import VARIABLE as OUR_KEYS


@dataclass(frozen=True)
class Unsupported:
    setting: str
    """A key's path, or `$` and a variable's name."""
    message: str
    cure: str
    stops: bool = True

    def __str__(self) -> str:
        return f"{self.message} {self.cure}"


_IGNORED = {
    # These build an image, or describe the project.
    *("python_version", "node_version", "api_version", "base_image", "image_distro", "source", "keep_pkg_tools"),
    *("pip_config_file", "pip_installer", "dockerfile_lines", "project_root", "package"),
    *("name", "version", "description", "author", "license"),
    # These set up something that does not exist here, or say how often to do what is done as it comes due.
    *("ui_config", "auth.disable_studio_auth", "auth.openapi", "auth.cache"),
    *("http.disable_a2a", "http.disable_event_streaming", "http.logging_headers"),
    *("checkpointer.ttl.sweep_interval_minutes", "checkpointer.ttl.sweep_limit", "store.ttl.sweep_interval_minutes"),
    # Nothing is stored in the format to which the first applies, and LangGraph's server does not read the second.
    *("checkpointer.serde.allowed_json_modules", "checkpointer.serde.allowed_msgpack_modules"),
    # Webhooks go only to listed hosts, which LangGraph's server exempts from both.
    *("webhooks.url.disable_loopback", "webhooks.url.disable_private_ips"),
}
_ENCRYPTION = "Data would be stored unencrypted.", f"Set ${OUR_KEYS} in its place, and remove it."
_OWN_SAVER = (
    "The threads in that checkpointer would seem to vanish.",
    "Remove it. `counterfoil db import` brings threads over from the stock savers.",
)
# For each, what would happen without it, and the cure.
_REFUSED = {
    "encryption": _ENCRYPTION,
    "checkpointer.path": _OWN_SAVER,
    "checkpointer.backend": _OWN_SAVER,
    "checkpointer.uri": _OWN_SAVER,
    "store.path": (
        "The memories in that store would seem to vanish.",
        "Remove it, and copy them in with `client.store.put_item`.",
    ),
    "checkpointer.ttl.strategy": (
        "Only `delete` is, so old checkpoints would be kept for ever.",
        "Remove `checkpointer.ttl`, and set $COUNTERFOIL_KEEP_CHECKPOINTS=1.",
    ),
    "checkpointer.serde.pickle_fallback": (
        "Nothing is pickled, so a run whose state needs that would fail.",
        "Keep JSON data, messages, dataclasses and Pydantic models in the state, and set it to false.",
    ),
    "auth.allow_langsmith_api_keys": (
        "Callers with a LangSmith key would be sent to the project's own `authenticate`.",
        "Have that function accept them, and remove it.",
    ),
}
_WARNED = {
    "ui": ("Graphs still send their UI messages, but /ui serves no components.", "Bundle them with the front end."),
    "priority": ("Runs give the same results, but tenants take turns for a free slot.", "Remove it."),
    "disable_persistence": ("Threads outlast a restart.", "To start afresh, give --db a new file."),
}
# A section has each of these, but at the top level they are likelier to be another tool's.
_ANYONES = ("app", "backend", "headers", "include", "exclude", "mode", "path", "strategy", "uri", "url")
# JSON has no comments, so people write them as keys. `$schema` and `_INTERNAL_docker_tag` also match.
_COMMENT = re.compile(r"[$_#/]|x-|comments?$")


def among_keys(data: Mapping[str, Any], parts: Collection[BaseModel], file_name: str) -> Iterator[Unsupported]:
    """Yield the unsupported keys in a file's `data`. Those that are supported are the fields of `parts`."""
    known = dict(field for part in parts for field in _fields(part))
    for path, value in _unread(data, known):
        key, above = f"`{path}` in {file_name}", path.rpartition(".")[0]
        if path in _REFUSED or path in _WARNED:
            if value is not False:
                outcome, cure = (_REFUSED | _WARNED)[path]
                yield Unsupported(path, f"{key} is not supported. {outcome}", cure, stops=path in _REFUSED)
        elif meant := _meant(path, [*known, *_REFUSED, *(it for it in _IGNORED if above and "." in it)], data):
            yield Unsupported(path, f"{key} is not a setting.", f"Did you mean `{meant}`? If not, remove it.")
        elif above or (isinstance(value, dict) and "path" in value):  # Perhaps a later server's, and perhaps a guard.
            yield Unsupported(path, f"{key} is not supported, and could change results.", "Remove it.")
        else:  # Other tools keep their keys at the top level.
            message = f"{key} is not supported, and LangGraph's server does not read it either."
            yield Unsupported(path, message, "Remove it, unless another tool does.", stops=False)


def _fields(model: BaseModel, above: str = "") -> Iterator[tuple[str, bool]]:
    """Yield the path of each field, and whether it is a section with fields of its own."""
    for name in type(model).model_fields:
        value = getattr(model, name)
        yield above + name, isinstance(value, BaseModel)
        if isinstance(value, BaseModel):
            yield from _fields(value, f"{above}{name}.")


def _unread(data: Mapping[str, Any], known: Mapping[str, bool], above: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in data.items():
        path = above + name
        if "." in name or path not in known:  # "http.app" as one key is not read.
            if path not in _IGNORED and value not in (None, {}, [], "") and not _COMMENT.match(name):
                yield path, value
        elif known[path] and isinstance(value, dict):
            yield from _unread(value, known, f"{path}.")


def _meant(path: str, known: Collection[str], data: Mapping[str, Any]) -> str | None:
    """Return the key of which `path` is a misspelling, or which has its name in another section."""
    above, _, name = path.rpartition(".")
    beside = {it.rpartition(".")[2]: it for it in known if it.rpartition(".")[0] == above and it not in data}
    if close := get_close_matches(name.strip().lower(), beside, n=1, cutoff=0.75):
        return None if beside[close[0]] == path else beside[close[0]]
    if not above and name in _ANYONES:
        return None
    elsewhere = [it for it in known if it.endswith(f".{name}")]
    return elsewhere[0] if len(elsewhere) == 1 else None


def of_value(path: str, file_name: str) -> Unsupported:
    """Return the refusal of a key that is supported with some values, but not with the one that it has."""
    outcome, cure = _REFUSED[path]
    return Unsupported(path, f"`{path}` in {file_name} is not supported with that value. {outcome}", cure)


# An image that `langgraph build` made has each section of the file in a variable.
_SECTIONS = ("auth", "http", "store", "checkpointer", "webhooks", "encryption")
_REFUSED_VARIABLES = {
    "LANGGRAPH_AES_KEY": _ENCRYPTION,
    "LANGGRAPH_AUTH_TYPE": (
        "Callers would not be checked with LangSmith.",
        "Give langgraph.json an `auth`, or make keys with `counterfoil keys create`, and unset it.",
    ),
    "LANGGRAPH_CONFIG": ("Graphs would run without that config.", "Use `graph.with_config(...)`, and unset it."),
    "LS_DEFAULT_CHECKPOINTER_BACKEND": _OWN_SAVER,
    "BG_JOB_TIMEOUT_SECS": ("Runs would not time out.", "Give the policy a `budget.active_time`, and unset it."),
    "FF_CRONS_ENABLED": ("Crons would fire.", "Refuse them in an `@auth.on.crons` handler, and unset it."),
    "HTTP_MAX_REQUEST_BODY_BYTES": (
        f"Bodies of up to {limits.BODY_BYTES // limits.MB} MB would be accepted, and no larger.",
        "Set a lower limit in a proxy or in `http.app`'s middleware, and unset it.",
    ),
}
# The values that ask for what is done here anyway.
_AS_HERE = {
    "LANGGRAPH_AUTH_TYPE": ("noop",),
    "LS_DEFAULT_CHECKPOINTER_BACKEND": ("default",),
    "FF_CRONS_ENABLED": ("true", "1"),
    "HTTP_MAX_REQUEST_BODY_BYTES": (str(limits.BODY_BYTES),),
}


def among_variables(data: Mapping[str, Any], file_name: str) -> Iterator[Unsupported]:
    """Yield the variables of LangGraph's server that are set, and would change results. No value is quoted."""
    for section in _SECTIONS:
        name = f"LANGGRAPH_{section.upper()}"
        if _asks_for_other(os.environ.get(name, ""), data.get(section)):
            cure = f"Put its value under `{section}` in {file_name}, and unset it."
            yield Unsupported(f"${name}", f"${name} is not supported. The server would start without it.", cure)
    for name, (outcome, cure) in _REFUSED_VARIABLES.items():
        is_replaced = name == "LANGGRAPH_AES_KEY" and os.environ.get(OUR_KEYS)
        if not is_replaced and os.environ.get(name, "").strip().lower() not in ("", *_AS_HERE.get(name, ())):
            yield Unsupported(f"${name}", f"${name} is not supported. {outcome}", cure)


def _asks_for_other(text: str, section: Any) -> bool:
    with suppress(ValueError):
        return json.loads(text) not in (None, {}, section)
    return bool(text.strip())
