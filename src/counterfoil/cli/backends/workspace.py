"""What a command works on when there is no server: the project, the database, and who is acting."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import chdir, closing, contextmanager, redirect_stdout
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from counterfoil.cli.backends.base import DB, MODE, POLICY, Suggest
from counterfoil.core.errors import InvalidInput, NotFound
from counterfoil.core.principal import superuser
from counterfoil.policy import files
from counterfoil.policy.sections import suggestion
from counterfoil.policy.source import PolicyFile
from counterfoil.runtime.project.manifest import FILE_NAME, Project, load_env_file, os_user
from counterfoil.store.db import engines, probe
from counterfoil.store.db.database import Database
from counterfoil.store.db.transaction import Tx

if TYPE_CHECKING:
    from counterfoil.runtime.sync_app import App

T = TypeVar("T")

_SQLITE_SUFFIXES = (".db", ".sqlite", ".sqlite3")
# Only bounds how long a read may sit idle on PostgreSQL: these connections hold no run.
_READ_LEASE = 10


class Workspace:
    """A project and its database. Make it before importing LangGraph, which reads some variables only on import."""

    def __init__(
        self,
        db: str | None,
        config: Path | None,
        tenant: str | None = None,
        policy: str | None = None,
        mode: str | None = None,
    ) -> None:
        self.by = superuser(os_user(), "default" if tenant is None else tenant)
        self._db, self._config, self._from_shell = db, config, DB in os.environ
        self._policy, self._mode, self._policy_from_shell = policy, mode, POLICY in os.environ
        self.project = Project.read(config) if config else Project.find(Path.cwd())
        if self.project:
            self.project.load_environment()
        else:
            load_env_file(Path(".env"))

    @cached_property
    def url(self) -> engines.URL:
        root = self.project.root if self.project else Path.cwd()
        given = self._db if self._db is not None else os.environ.get(DB) or engines.DEFAULT_URL
        # What the project says is relative to the project, or each of its folders would get a database.
        base = Path.cwd() if self._db is not None or (self._from_shell and os.environ[DB]) else root
        if ":/" not in given and (given.endswith(_SQLITE_SUFFIXES) or os.path.isfile(base / given)):
            return engines.parse(base / os.path.expanduser(given))
        with chdir(base):
            return engines.parse(given)

    @property
    def is_named(self) -> bool:
        return self._db is not None or bool(os.environ.get(DB))

    @property
    def is_new_project(self) -> bool:
        """Whether nothing has run here yet, so that an empty list is the truth and not a sign of a mistyped address."""
        return self.project is not None and not self.is_named and probe.is_absent(self.url)

    def policy_path(self, given: str | None = None) -> Path | None:
        """Return the absolute path of the policy file `given`, or else of the file in force."""
        root = self.project.root if self.project else Path.cwd()
        if (given := self._policy if given is None else given) is not None:
            base = Path.cwd()
        elif given := os.environ.get(POLICY):
            base = Path.cwd() if self._policy_from_shell else root
        elif self.project and (given := self.project.manifest.counterfoil.policy):
            base = root
        else:
            return None
        if not given:  # An unset shell variable must not mean "no policy".
            raise InvalidInput("The policy's path is empty.", code="bad_policy")
        return Path(os.path.abspath(base / os.path.expanduser(given)))

    def _named_mode(self) -> tuple[str | None, str]:
        """Return the policy mode that was asked for, and the option, variable or file that names it."""
        if self._mode is not None:
            return self._mode, "--mode"
        if mode := os.environ.get(MODE):
            return mode, f"${MODE}"
        return self.project.manifest.counterfoil.mode if self.project else None, FILE_NAME

    def policy_at(self, path: Path, mode: str | None = None) -> PolicyFile:
        """Open a policy file in `mode`, or else in the mode that would be in force."""
        mode, source = self._named_mode() if mode is None else (mode, "--mode")
        if mode is not None and mode not in (known := files.modes(path, files.content(path))):
            raise files.unusable(path, f"has no mode {mode!r}, which {source} names. {suggestion(mode, known)}")
        return PolicyFile(path, mode)

    @cached_property
    def policy(self) -> PolicyFile | None:
        if path := self.policy_path():
            return self.policy_at(path)
        mode, source = self._named_mode()
        if mode is not None:  # Whoever asks for `strict` must not get no policy at all.
            raise InvalidInput(
                f"{source} names the mode {mode!r}, but there is no policy. Name its file with --policy, ${POLICY}, "
                f'or "counterfoil": {{"policy": "./policy.yaml"}} in {FILE_NAME}.',
                code="no_policy",
            )
        return None

    def required_project(self) -> Project:
        if self.project is None:
            raise InvalidInput(
                f"There is no {FILE_NAME} in {Path.cwd()} or above it. Go to your project, name it with --config, "
                "or make one with `counterfoil init desk`.",
                code="no_project",
            )
        return self.project

    def require_named_or_project(self) -> None:
        """Refuse to create a database that no server would ever open."""
        if not self.is_named:
            self.required_project()

    def _require_database(self) -> None:
        if probe.is_absent(self.url):
            raise NotFound(
                f"There is no Counterfoil database at {self.address}. Check --db and ${DB}, "
                "or start a run with `counterfoil run`.",
                code="no_database",
            )

    @property
    def address(self) -> str:
        return engines.name_of(self.url)

    @contextmanager
    def database(self, *, create: bool = False, as_stored: bool = False) -> Iterator[Database]:
        if not create:
            self._require_database()
        with closing(Database(self.url, _READ_LEASE, as_stored=as_stored)) as db:
            yield db

    def read(self, work: Callable[[Tx], T]) -> T:
        with self.database() as db:
            return db.read(work)

    @contextmanager
    def app(self, *, graphs: bool, policy: PolicyFile | None = None, create: bool = False) -> Iterator["App"]:
        """Open an `App` on the database. An exception, Ctrl-C included, closes it with `wait=False`."""
        url = self.url
        if not create:
            self._require_database()
        from counterfoil.runtime.sync_app import App

        db = Path(url.database or "") if url.get_backend_name() == "sqlite" else url.render_as_string(False)
        # What a graph prints must not end up inside the JSON.
        with (
            redirect_stdout(sys.stderr),
            App(self.project.graphs() if self.project and graphs else {}, db, policy=policy) as app,
        ):
            yield app

    @property
    def suggest(self) -> Suggest:
        may_hold_secret = self.url.password or self.url.query
        # Without a project, the command is meant for another folder, where a relative path would lead astray.
        given = self._db if self.project or self.url.get_backend_name() != "sqlite" else self.url.database
        options = [] if given is None else ["--db", "URL" if may_hold_secret else given]
        options += ["--config", str(self._config)] if self._config else []
        path = self._policy if self.project or self._policy is None else os.path.abspath(self._policy)
        policy = [] if path is None else ["--policy", path]
        policy += [] if self._mode is None else ["--mode", self._mode]
        return Suggest(tuple(options), self.by.tenant, policy=tuple(policy))
