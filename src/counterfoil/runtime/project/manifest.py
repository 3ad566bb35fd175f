"""A project, as its `langgraph.json` describes it. Reading one runs none of its code until a graph is asked for."""

import getpass
import json
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from dotenv import load_dotenv
from pydantic import BaseModel, ConfigDict, PositiveFloat, StrictInt, ValidationError, field_validator

from counterfoil.core.errors import InvalidInput, NotFound
from counterfoil.runtime.project import loader

if TYPE_CHECKING:
    from counterfoil.graph.memory_index import MemoryIndex
    from counterfoil.runtime.project.registry import Graphs

log = logging.getLogger("counterfoil")

M = TypeVar("M", bound=BaseModel)

FILE_NAME = "langgraph.json"


class Ours(BaseModel):
    """The `counterfoil` key. A misspelt `migrations` must not be passed over."""

    model_config = ConfigDict(extra="forbid")

    version: str | StrictInt | None = None
    migrations: str | None = None
    policy: str | None = None
    mode: str | None = None


class MemoryTtl(BaseModel):
    default_ttl: PositiveFloat | None = None
    refresh_on_read: bool = True


class Store(BaseModel):
    model_config = ConfigDict(extra="allow")

    ttl: MemoryTtl | None = None
    index: dict[str, Any] | None = None


class Manifest(BaseModel):
    """Other keys belong to other tools, and are kept in `model_extra`."""

    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True)

    graphs: dict[str, str]
    dependencies: list[str] = []
    env: str | dict[str, str] | None = None
    store: Store | None = None
    counterfoil: Ours = Ours()

    @field_validator("graphs", mode="before")
    @classmethod
    def _paths_only(cls, graphs: Any) -> Any:
        if not isinstance(graphs, dict):
            return graphs
        return {name: entry.get("path") if isinstance(entry, dict) else entry for name, entry in graphs.items()}


@dataclass(frozen=True)
class Project:
    file: Path
    manifest: Manifest

    @classmethod
    def find(cls, start: Path) -> Self | None:
        """In this folder, or the nearest one above it."""
        files = (folder / FILE_NAME for folder in (start, *start.parents))
        return next((cls.read(file) for file in files if os.path.isfile(file)), None)

    @classmethod
    def read(cls, path: Path) -> Self:
        """`path` is the file, or the folder that holds it."""
        file = Path(os.path.abspath(path / FILE_NAME if os.path.isdir(path) else path))
        try:
            data = json.loads(file.read_bytes())
        except OSError as error:
            raise _unusable(file, f"cannot be read: {error.strerror}") from error
        except UnicodeDecodeError as error:
            raise _unusable(file, "is not UTF-8 text. Save it as UTF-8") from error
        except (ValueError, RecursionError) as error:
            raise _unusable(file, f"is not valid JSON: {error}") from error
        if not isinstance(data, dict):
            raise _unusable(file, 'must hold an object, such as {"graphs": {"agent": "./agent.py:graph"}}')
        return cls(file, _validated(file, Manifest, data))

    @property
    def root(self) -> Path:
        return self.file.parent

    def load_environment(self) -> None:
        """Variables that are already set win over the project's."""
        env = self.manifest.env
        if isinstance(env, dict):
            try:
                os.environ.update({name: value for name, value in env.items() if name not in os.environ})
            except (ValueError, OSError) as error:
                raise _unusable(self.file, f"has a problem at env: {error}") from error
            return
        file = self.root / (env or ".env")
        if file.name != ".env" and not os.path.exists(file):  # A fresh clone seldom has its .env, and needs no warning.
            log.warning("%s names the env file %s, which does not exist.", self.file.name, file)
        load_env_file(file)

    def load(self, target: str, what: str) -> Any:
        """The object at `./file.py:name` or `package.module:name`."""
        return loader.load(target, what, self.root, self.local_dependencies, self.manifest.graphs.values())

    @property
    def local_dependencies(self) -> list[Path]:
        return [self.root / entry for entry in self.manifest.dependencies if os.path.isdir(self.root / entry)]

    def graph_name(self, name: str | None) -> str:
        names = list(self.manifest.graphs)
        if not names:
            raise _unusable(self.file, 'names no graphs. Add one, as in {"graphs": {"agent": "./agent.py:graph"}}')
        if name is None and len(names) > 1:
            raise InvalidInput(f"Say which graph with --graph. {self.file.name} has: {', '.join(names)}.")
        if name is not None and name not in names:
            raise NotFound(f"There is no graph {name!r}. {self.file.name} has: {', '.join(names)}.")
        return names[0] if name is None else name

    def graph(self, name: str) -> Any:
        """The graph, or its `Recipe`. `Graphs` says whether it is either."""
        from counterfoil.runtime.project.registry import Recipe

        what = f"The graph {name!r}"
        graph = loader.built(self.load(self.manifest.graphs[name], what), what, self.root)
        return Recipe(graph) if callable(graph) else graph

    def graphs(self) -> "Graphs":
        """All of them, even where one is wanted: only then can two effects with one name be noticed."""
        from counterfoil.runtime.project.registry import Graphs

        ours, store = self.manifest.counterfoil, self.manifest.store
        named = {name: self.graph(name) for name in self.manifest.graphs}
        migrations = self.load(ours.migrations, "The migrations") if ours.migrations else {}
        if not isinstance(migrations, dict):
            raise _unusable(
                self.file, f"names migrations that are a {type(migrations).__name__}, not a dict by older version"
            )
        ttl: Any = store and store.ttl and store.ttl.model_dump(include={"default_ttl", "refresh_on_read"})
        return Graphs(named, ours.version, migrations, ttl, self.memory_index())

    def memory_index(self) -> "MemoryIndex | None":
        """Return `store.index`. An `embed` that names the project's own code is imported."""
        from counterfoil.graph.memory_index import MemoryIndex

        if not (index := self.manifest.store and self.manifest.store.index):
            return None
        embed = index.get("embed")
        # A provider's name has no dot, though a model's may.
        if isinstance(embed, str) and (".py:" in embed or (":" in embed and "." in embed.partition(":")[0])):
            index = {**index, "embed": self.load(embed, "The store's `embed`")}
        return MemoryIndex(index, f"`store.index` in {self.file.name}")

    def checked(self, model: type[M]) -> M:
        """The keys that `Manifest` leaves to others."""
        return _validated(self.file, model, self.manifest.model_extra or {})


def _validated(file: Path, model: type[M], data: dict[str, Any]) -> M:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        raise _unusable(file, f"has a problem at {'.'.join(map(str, first['loc']))}: {first['msg']}") from error


def os_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container may run as a number that has no name.
        return f"uid-{os.getuid()}"


def load_env_file(file: Path) -> None:
    try:
        load_dotenv(file, encoding="utf-8-sig")
    except OSError as error:
        raise _unusable(file, f"cannot be read: {error.strerror}") from error
    except UnicodeEncodeError as error:
        raise _unusable(file, "holds text that this locale cannot encode. Use a UTF-8 locale") from error
    except ValueError as error:  # Bytes that do not decode, or the NULs of UTF-16.
        raise _unusable(file, "is not UTF-8 text. Save it as UTF-8") from error


def _unusable(file: Path, why: str) -> InvalidInput:
    return InvalidInput(f"{file} {why}.", code="bad_project")
