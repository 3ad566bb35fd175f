"""A policy file: YAML with a `mode` and, under `policies`, a mapping for each mode."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from counterfoil.core import limits
from counterfoil.core.errors import InvalidInput
from counterfoil.policy.sections import Sections, suggestion

_SHAPE = "as in {mode: strict, policies: {strict: {max_retries: 3}}}"


def unusable(path: Path, why: str) -> InvalidInput:
    return InvalidInput(f"{path} {why}", code="bad_policy")


def content(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limits.POLICY_BYTES + 1)
    except OSError as error:
        raise unusable(path, f"cannot be read: {error.strerror}.") from None
    if len(data) > limits.POLICY_BYTES:
        raise unusable(path, f"is larger than {limits.POLICY_BYTES // limits.KB} KB. Keep long lists elsewhere.")
    return data


def modes(path: Path, data: bytes) -> list[str]:
    with _reading(path):
        return [str(name) for name in _document(path, data)["policies"]]


def resolved(path: Path, data: bytes, mode: str | None) -> tuple[str, dict[Any, Any]]:
    """Return one mode's name and resolved data. Other modes may need variables that are not set here."""
    from omegaconf import DictConfig, OmegaConf

    with _reading(path):
        document = _document(path, data)
        names = {str(name): name for name in document["policies"]}
        chosen = mode if mode is not None else document.get("mode")
        if chosen is None and len(names) > 1:
            raise unusable(path, f"needs a `mode` that says which policy is in force: {', '.join(names)}.")
        mode = next(iter(names)) if chosen is None else str(chosen)
        if mode not in names:
            raise unusable(path, f"has no mode {mode!r}. {suggestion(mode, names)}")
        document["mode"] = mode  # For `${mode}`.
        policy = document["policies"][names[mode]]
        if not isinstance(policy, DictConfig):
            raise unusable(path, f"needs a mapping for the mode {mode!r}. For one with no rules, write {{}}.")
        if _size(policy, {}) > limits.POLICY_NODES:
            raise unusable(path, f"expands to more than {limits.POLICY_NODES} values. Keep long lists elsewhere.")
        whole: Any = OmegaConf.to_container(policy, resolve=True, throw_on_missing=True)
        return mode, whole


def _size(node: Any, known: dict[int, tuple[Any, int]]) -> int:
    """Count a node's values, since OmegaConf does not bound interpolations. `known` keeps nodes, and so ids, alive."""
    from omegaconf import DictConfig, OmegaConf

    if OmegaConf.is_config(node) and id(node) not in known:
        keys = node if isinstance(node, DictConfig) else range(len(node))
        known[id(node)] = node, 1 + sum(_size(node[key], known) for key in keys)
    return known[id(node)][1] if id(node) in known else 1


def _document(path: Path, data: bytes) -> Any:
    from omegaconf import DictConfig, OmegaConf  # Slow to import, and a run's own policy is stored as JSON.

    document = OmegaConf.load(io.BytesIO(data), max_yaml_expanded_nodes=limits.POLICY_NODES)
    policies = document.get("policies") if isinstance(document, DictConfig) else None
    if not isinstance(policies, DictConfig) or not policies:
        raise unusable(path, f"needs `policies`, with a mapping for each mode, {_SHAPE}.")
    unresolved = str(OmegaConf.to_container(document))
    for name in Sections.model_fields:
        if name in document and "${" + name not in unresolved:
            raise unusable(path, f"has `{name}` outside any mode, where it would do nothing. Move it, {_SHAPE}.")
    return document


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    import yaml
    from omegaconf.errors import OmegaConfBaseException

    try:
        yield
    except yaml.reader.ReaderError as error:
        raise unusable(path, f"is not UTF-8 text (at byte {error.position}). Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "cannot start any token" in str(error.problem) else ""
        raise unusable(path, f"is not valid YAML{line}: {str(error.problem).partition('. ')[0]}.{hint}") from None
    except OmegaConfBaseException as error:
        why = str(error).partition("\n")[0].removesuffix(".")
        raise unusable(path, f"has a problem{f' at {error.full_key}' if error.full_key else ''}: {why}.") from None
    except RecursionError:
        raise unusable(path, f"is nested more than {limits.DEPTH} levels deep. Flatten it.") from None
    except OSError:  # What OmegaConf raises for a lone number.
        raise unusable(path, f"must hold a mapping, {_SHAPE}.") from None
    except (ValueError, TypeError, KeyError) as error:  # From a tag, such as `!!int x`.
        raise unusable(path, f"is not valid YAML: {error}.") from None
