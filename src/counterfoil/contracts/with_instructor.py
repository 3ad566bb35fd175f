"""Repair inside Instructor's own loop, which knows how to word a correction for each provider.

Instructor is given a stand-in model whose validation is the contract's check, and a retry rule that counts the attempts
which never reach it: a refusal, a cut-off reply, or no answer at all.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, Generic

from instructor import AsyncInstructor
from instructor.core.exceptions import InstructorRetryException, ResponseParsingError
from instructor.core.hooks import Hooks
from pydantic import BaseModel
from tenacity import AsyncRetrying, RetryCallState, Retrying

from counterfoil.contracts import replies
from counterfoil.contracts.attempts import Attempts, make_durable
from counterfoil.contracts.built import Built, M
from counterfoil.contracts.verdict import Verdict
from counterfoil.core.errors import InvalidInput
from counterfoil.store.db.database import off_loop

_OURS = ("response_model", "max_retries", "messages", "stream")


def extract(built: Built[M], client: Any, prompt: Any, input: Any, options: dict[str, Any]) -> M:
    if isinstance(client, AsyncInstructor):
        raise InvalidInput("This Instructor client is async. Use `await contract.aextract(...)`.")
    extraction = _Extraction(built, prompt, input, options)
    extraction.attempts.resume()
    with extraction.under_way():
        retrying = Retrying(retry=extraction.should_retry, sleep=lambda _: make_durable())
        client.create(max_retries=retrying, **extraction.arguments)
    return extraction.value()


async def aextract(built: Built[M], client: Any, prompt: Any, input: Any, options: dict[str, Any]) -> M:
    if not isinstance(client, AsyncInstructor):
        raise InvalidInput("This Instructor client is not async. Use `contract.extract(...)`.")
    extraction = _Extraction(built, prompt, input, options)
    await off_loop(extraction.attempts.resume)
    with extraction.under_way():
        retrying = AsyncRetrying(retry=extraction.should_retry, sleep=lambda _: off_loop(make_durable))
        await client.create(max_retries=retrying, **extraction.arguments)
    return extraction.value()


class _Extraction(Generic[M]):
    def __init__(self, built: Built[M], prompt: Any, input: Any, options: dict[str, Any]) -> None:
        if taken := [name for name in _OURS if name in options]:
            raise InvalidInput(f"Leave out `{taken[0]}`: the contract and its policy decide that.")
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        self.attempts = Attempts(built, "instructor", prompt if input is None else input)
        self._response: Any = None
        self._verdict: Verdict[M] | None = None
        hooks = Hooks()
        hooks.on("completion:response", self._note)
        self.arguments = {
            **options,
            "response_model": _stand_in(built.model),
            "messages": messages,
            "hooks": options["hooks"] + hooks if options.get("hooks") else hooks,
        }

    def _note(self, response: Any) -> None:
        self._response = response

    @contextmanager
    def under_way(self) -> Iterator[None]:
        """Run a call of Instructor and unwrap its errors, or a pause or a provider's error would not be recognised."""
        token = _extraction.set(self)
        try:
            yield
        except InstructorRetryException as error:
            raise error.__cause__ or error from None
        finally:
            _extraction.reset(token)

    def validate(self, data: Any) -> BaseModel:
        built, ending = self.attempts.built, replies.ending_of(self._response)
        self._response = None  # So that an error in the user's own check is not taken for a missing answer.
        self._verdict = built.ended(ending) if ending else built.judge(data, self.attempts.input)
        if not self._verdict:
            raise ResponseParsingError(self._verdict.feedback)
        return self._verdict.require()

    def should_retry(self, state: RetryCallState) -> bool:
        error = state.outcome.exception() if state.outcome else None
        built, verdict, response = self.attempts.built, self._verdict, self._response
        self._verdict = self._response = None
        if verdict is None:
            if ending := replies.ending_of(response) or (error and replies.ending_in(error)):
                verdict = built.ended(ending)
            elif response is not None and isinstance(error, ValueError | ResponseParsingError):
                verdict = built.failed(replies.NO_ANSWER)
            else:
                return False
        return not self.attempts.count(verdict)

    def value(self) -> M:
        return self.attempts.count(self._verdict or self.attempts.built.failed(replies.NO_ANSWER)).require()


_extraction: ContextVar[_Extraction[Any]] = ContextVar("counterfoil_instructor")


@lru_cache(maxsize=256)
def _stand_in(model: type[BaseModel]) -> type[BaseModel]:
    def validate(cls: type[BaseModel], /, data: Any, **_: Any) -> BaseModel:
        # Instructor sets attributes on what it is given, so it gets a copy.
        return cls.model_construct(**dict(BaseModel.__iter__(_extraction.get().validate(data))))

    body = {"__doc__": model.__doc__, "__module__": model.__module__}
    methods: dict[str, Any] = dict.fromkeys(("model_validate", "model_validate_json"), classmethod(validate))
    return type(model.__name__, (model,), {**body, **methods})
