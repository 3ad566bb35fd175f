"""What the SDK's clients send. Fields that are not named here are ignored, since newer clients add some."""

from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal, Self

from langgraph.constants import END
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, StringConstraints, model_validator

from counterfoil.core import limits
from counterfoil.core.errors import InvalidInput
from counterfoil.graph.streaming.sdk_recorder import MODES
from counterfoil.server.auth.authorization import checked_metadata
from counterfoil.server.http.routing import Limit, Name, Offset
from counterfoil.server.runs.run_request import RunRequest


def listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _known_modes(modes: list[str]) -> list[str]:
    if unknown := [mode for mode in modes if mode not in MODES]:
        raise ValueError(f"the mode {unknown[0]!r:.80} is not supported. Use {', '.join(MODES)}")
    return list(dict.fromkeys(modes))


def _fits_a_path(name: str) -> str:
    if "/" in name or name in (".", ".."):
        raise ValueError("an id cannot hold a slash, or be only dots")
    return name


Metadata = Annotated[dict[str, Any], AfterValidator(checked_metadata), Field(default_factory=dict)]
NewId = Annotated[Name, AfterValidator(_fits_a_path)]
Namespace = Annotated[str, StringConstraints(max_length=limits.KEY_LENGTH, pattern=r"^[^\x00]*$")]
Modes = Annotated[
    list[str], BeforeValidator(listed, json_schema_input_type=list[str] | str), AfterValidator(_known_modes)
]
Breakpoints = Literal["*"] | list[Name]
Selection = Annotated[list[Name], Field(max_length=100)]
Ids = Annotated[list[Name], Field(max_length=limits.PAGE)]
IfExists = Literal["raise", "do_nothing"]
Strategy = Literal["reject", "interrupt", "rollback", "enqueue"]


class Body(BaseModel):
    clearable: ClassVar[tuple[str, ...]] = ()
    """The fields that `null` clears. For any other field, `null` is the same as leaving it out."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None or key in cls.clearable}


class Paging(Body):
    limit: Limit = 10
    offset: Offset = 0
    sort_order: Literal["asc", "desc"] = "desc"
    select: Selection | None = None

    def headers(self, found: int) -> dict[str, str]:
        """Return a page's headers. As on LangGraph's server, the total counts only one item past the page."""
        end = self.offset + self.limit
        total = {"X-Pagination-Total": str(max(self.offset, min(found, end + 1)))}
        return total | ({"X-Pagination-Next": str(end)} if found > end else {})

    def page(self, documents: Iterable[dict[str, Any]], key: str) -> list[dict[str, Any]]:
        ordered = sorted(documents, key=lambda it: (it[key] is None, it[key]), reverse=self.sort_order == "desc")
        return [selected(document, self.select) for document in ordered[self.offset : self.offset + self.limit]]


def selected(document: dict[str, Any], fields: Sequence[str] | None) -> dict[str, Any]:
    if unknown := [name for name in fields or () if name not in document]:
        raise InvalidInput(f"select: There is no field {unknown[0]!r}. Choose among {', '.join(document)}.")
    return {name: document[name] for name in fields} if fields else document


class Address(Body):
    checkpoint_id: Name | Literal[""] = ""
    checkpoint_ns: Namespace = ""


class AtCheckpoint(Body):
    checkpoint: Address = Address()
    checkpoint_id: Name | Literal[""] = ""

    @property
    def at(self) -> str | None:
        return self.checkpoint.checkpoint_id or self.checkpoint_id or None


class Config(Body):
    configurable: dict[str, Any] = Field(default_factory=dict)
    metadata: dict[str, Any] = Field(default_factory=dict)
    tags: list[str] = Field(default_factory=list)
    recursion_limit: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    max_concurrency: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    run_name: str | None = None


class Send(Body):
    node: Name
    input: Any = None
    arg: Any = None


class Command(Body):
    resume: Any = None
    update: dict[str, Any] | list[tuple[str, Any]] = Field(default_factory=dict)
    goto: Annotated[list[Name | Send], BeforeValidator(listed)] = Field(default_factory=list)

    @model_validator(mode="after")
    def _without_idle_end(self) -> Self:
        """Drop `END` from a resume's `goto`. As in LangGraph, the task that is answered goes on regardless."""
        if self.resume is not None and END in self.goto:
            self.goto = [target for target in self.goto if target != END]
        return self


class RunOptions(Body):
    """What a run and a cron have in common."""

    input: Any = None
    metadata: Metadata
    config: Config = Config()
    context: dict[str, Any] | None = None
    webhook: Annotated[str, StringConstraints(max_length=2000)] | None = None
    interrupt_before: Breakpoints | None = None
    interrupt_after: Breakpoints | None = None
    stream_mode: Modes = Field(default_factory=lambda: ["values"])
    stream_subgraphs: bool = False
    multitask_strategy: Strategy = "enqueue"
    durability: Literal["sync", "async", "exit"] = "async"


class RunCreate(RunOptions, AtCheckpoint):
    assistant_id: Name
    command: Command | None = None
    if_not_exists: Literal["create", "reject"] = "reject"
    on_disconnect: Literal["cancel", "continue"] = "continue"
    on_completion: Literal["delete", "keep"] = "delete"
    after_seconds: Annotated[float, Field(ge=0, le=366 * 86400)] = 0

    @model_validator(mode="after")
    def _without_input_beside_command(self) -> Self:
        """Let a command replace the input, as LangGraph does. Front ends send `{}` or their whole state beside it."""
        if self.command is not None and self.command != Command():
            self.input = None
        return self

    def on(self, thread: str | None) -> RunRequest:
        """Return the request in the form that every route shares."""
        same = {field.name for field in fields(RunRequest)} - {"config", "command"}
        return RunRequest(
            self.assistant_id,
            thread,
            **self.model_dump(include=same),
            config=self.config.model_dump(exclude_unset=True),
            command=self.command.model_dump(exclude_unset=True) if self.command else None,
            creates_thread=self.if_not_exists == "create" and (self.command is None or self.command.resume is None),
            is_temporary=self.on_completion == "delete",
        )
