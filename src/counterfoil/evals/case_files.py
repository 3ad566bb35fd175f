"""Reading cases from YAML, JSONL or CSV. An error names the line of the bad case."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from counterfoil.core import limits
from counterfoil.core.errors import InvalidInput
from counterfoil.core.values import as_json, digest
from counterfoil.evals.cases import Case, Expect
from counterfoil.policy.sections import suggestion

_TEXTS: dict[str, Any] = {"name": {}, "input": {}, "expect": {"contains": {}, "evidence": {}}}
_LONGEST = 64 * limits.MB
_DELIMITERS = ",;\t"
_JSON = re.compile(r'\{\s*["}]|\[\s*["{\]]')


class _Bad(Exception):
    def __init__(self, line: int, why: str) -> None:
        self.line, self.why = line, why


def read(file: Path) -> list[Case]:
    reader = _READERS.get(file.suffix.lower())
    if reader is None:
        raise InvalidInput(f"{file} must be named {', '.join(_READERS)}. From a spreadsheet, save it as CSV UTF-8.")
    cases: dict[str, Case] = {}
    try:
        if file.stat().st_size > _LONGEST:
            raise InvalidInput(f"{file} is larger than {_LONGEST // limits.MB} MB.", code="too_large")
        for line, row in reader(file.read_text(encoding="utf-8-sig")):
            case = _case_in(line, row)
            if cases.setdefault(case.name, case) is not case:
                raise _Bad(line, f"The name {case.name!r} is taken. A case with no `name` is named by its input.")
    except OSError as error:
        raise InvalidInput(f"{file} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError:
        raise InvalidInput(f"{file} is not UTF-8 text. Save it as UTF-8, or from a spreadsheet as CSV UTF-8.") from None
    except RecursionError:
        raise InvalidInput(f"{file} is nested more than {limits.DEPTH} levels deep.", code="too_deep") from None
    except _Bad as bad:
        raise InvalidInput(f"{file}, line {bad.line}: {bad.why}", code="bad_case") from None
    if not cases:
        raise InvalidInput(f"{file} has no cases.", code="bad_case")
    return list(cases.values())


def _case_in(line: int, row: Any) -> Case:
    if not isinstance(row, dict) or row.get("input") in (None, ""):
        raise _Bad(line, "A case needs an `input`: the user's message, or the graph's whole input.")
    try:
        row = as_json(row, "The case", limits.INPUT_BYTES)
        # Not by its position, or adding a row would pair every later case with the wrong one in a comparison.
        text = row["input"] if isinstance(row["input"], str) else json.dumps(row["input"], sort_keys=True)
        return Case.model_validate({"name": _shortened(text), **row})
    except InvalidInput as error:
        raise _Bad(line, error.message) from None
    except ValidationError as error:
        first = error.errors()[0]
        where, why = ".".join(map(str, first["loc"][:2])), first["msg"]
        if first["type"] == "extra_forbidden":
            known = Expect.model_fields if len(first["loc"]) > 1 else Case.model_fields
            why = f"There is no such field. {suggestion(str(first['loc'][-1]), known)}"
        raise _Bad(line, f"{where}: {why}") from None


def _shortened(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= 80 else f"{text[:70]}... {digest(text)[:6]}"


class _Loader(yaml.SafeLoader):
    """A YAML loader that refuses repeated keys, and keeps `no` and `12:30` as text, as YAML 1.2 does."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise _Bad(key.start_mark.line + 1, f"The key {key.value!r} comes twice.")
            seen.add(key.value if isinstance(key, yaml.ScalarNode) else None)
        return super().construct_mapping(node, deep)

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
        is_text = tag.endswith(":timestamp") or (tag.endswith(":bool") and value.lower() not in ("true", "false"))
        is_text |= tag.endswith((":int", ":float")) and (":" in value or (value[:1] == "0" and value[1:2].isdigit()))
        return self.DEFAULT_SCALAR_TAG if is_text else tag


def _keep_as_typed(node: yaml.Node, fields: dict[str, Any]) -> None:
    """Tag the scalars under `fields` as text, so that `12.50` does not become "12.5"."""
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        if isinstance(key, yaml.ScalarNode) and key.value in fields:
            _keep_as_typed(value, fields[key.value])
            is_list = isinstance(value, yaml.SequenceNode) and key.value != "input"
            for it in value.value if is_list else [value]:
                if it.tag.endswith((":int", ":float", ":bool")):
                    it.tag = _Loader.DEFAULT_SCALAR_TAG


def _yaml(text: str) -> Iterator[tuple[int, Any]]:
    try:
        loader = _Loader(text)
        node = loader.get_single_node()
        if isinstance(node, yaml.MappingNode):
            node = next((value for key, value in node.value if key.value == "cases"), node)
        if node is not None and not isinstance(node, yaml.SequenceNode):
            raise _Bad(node.start_mark.line + 1, "It must hold a list of cases, by itself or under `cases`.")
        for item in node.value if node else ():
            _keep_as_typed(item, _TEXTS)
            try:
                yield item.start_mark.line + 1, loader.construct_object(item, deep=True)
            except (ValueError, KeyError, AttributeError) as error:  # From a value that does not suit its tag.
                raise _Bad(item.start_mark.line + 1, f"It is not valid YAML: {error}.") from None
    except yaml.YAMLError as error:
        mark, why = getattr(error, "problem_mark", None), getattr(error, "problem", None) or str(error).split("\n")[0]
        raise _Bad(mark.line + 1 if mark else 1, f"It is not valid YAML: {why}.") from None


def _once(line: int, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).most_common(1):
        if count > 1:
            raise _Bad(line, f"The key {key!r} comes twice.")
    return dict(pairs)


def _jsonl(text: str) -> Iterator[tuple[int, Any]]:
    for line, row in enumerate(text.split("\n"), 1):
        try:
            yield from [(line, json.loads(row, object_pairs_hook=partial(_once, line)))] if row.strip() else []
        except ValueError as error:
            raise _Bad(line, f"It is not one whole JSON object: {getattr(error, 'msg', error)}.") from None


def _csv(text: str) -> Iterator[tuple[int, Any]]:
    """Yield each CSV row with its line number. A column's name is a path, such as `expect.output.intent`."""
    first, _, rest = text.partition("\n")
    hint = first.strip().removeprefix("sep=") if first.startswith("sep=") else ""  # Excel's own line.
    text, skipped = (rest, 1) if hint else (text, 0)
    delimiter = hint[:1] or max(_DELIMITERS, key=text.lstrip().partition("\n")[0].count)
    csv.field_size_limit(max(csv.field_size_limit(), limits.INPUT_BYTES))
    rows, names, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True), None, 1
    try:
        for cells in rows:
            cells = [cell.strip() for cell in cells]
            if any(cells) and names is None:
                names = [_path_of(cell) for cell in cells]
            elif any(cells) and names is not None and names != [_path_of(cell) for cell in cells]:  # Joined files.
                yield line + skipped, _nested(line + skipped, names, cells)
            line = rows.line_num + 1
    except csv.Error as error:
        raise _Bad(line + skipped, f"It is not valid CSV: {error}. Check its quotes.") from None


def _path_of(heading: str) -> list[str]:
    """Split a column's heading into a path. Our own field names may be in any case; the user's keys stay as typed."""
    parts = heading.split(".", 2 if heading.lower().startswith("expect.") else 1)
    ours = 2 if parts[0].lower() == "expect" else 1
    ends = (
        parts[ours:]
        if parts[:ours][-1].lower() == "output"
        else [it for part in parts[ours:] for it in part.split(".")]
    )
    return [*(part.strip().lower().replace(" ", "_") for part in parts[:ours]), *ends]


def _nested(line: int, names: list[list[str]], cells: list[str]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for at, cell in ((at, cell) for at, cell in enumerate(cells) if cell):
        if at >= len(names) or not names[at][0]:
            raise _Bad(line, f"Cell {at + 1} has no heading. Put text that holds the delimiter in quotes.")
        *outer, last = names[at]
        place = row
        for name in outer:
            place = place.setdefault(name, {}) if isinstance(place, dict) else None
        if not isinstance(place, dict) or last in place:
            raise _Bad(line, f"Two columns give {'.'.join(names[at])}.")
        try:
            place[last] = json.loads(cell) if _JSON.match(cell) else cell
        except ValueError as error:
            raise _Bad(line, f"{'.'.join(names[at])} begins as JSON does, but is not valid: {error}.") from None
    return row


_READERS = {".yaml": _yaml, ".yml": _yaml, ".jsonl": _jsonl, ".csv": _csv, ".tsv": _csv}
