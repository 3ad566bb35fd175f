"""Reading a request's body: within the limits, and only as JSON that can be stored."""

import asyncio
import json
from typing import Any

from fastapi import Request
from starlette.types import Receive, Scope

from counterfoil.core import limits
from counterfoil.core.errors import InvalidInput
from counterfoil.core.values import as_json
from counterfoil.server.http.problems import Refused

# A larger body is checked in a thread, so that other requests are not kept waiting.
_SMALL_BODY = 32 * limits.KB


class CheckedRequest(Request):
    def __init__(self, scope: Scope, receive: Receive, body_bytes: int = limits.BODY_BYTES) -> None:
        super().__init__(scope, receive)
        self._body_bytes = body_bytes
        self._content: bytes | None = None

    @property
    def _is_ours(self) -> bool:
        return str(self.scope["path"]).startswith(f"{self.scope.get('root_path', '')}/v1/")

    async def body(self) -> bytes:
        if self._content is None:
            most = self._body_bytes
            size = f"{most // limits.KB} KB" if most % limits.MB else f"{most // limits.MB} MB"
            too_large = Refused(413, "too_large", f"The body is larger than {size}.")
            if int(self.headers.get("content-length") or 0) > most:
                raise too_large
            content = bytearray()
            async for chunk in self.stream():
                content += chunk
                if len(content) > most:
                    raise too_large
            self._content = bytes(content)
        return self._content

    async def json(self) -> Any:
        if "counterfoil.body" not in self.scope:
            body, kind = await self.body(), self.headers.get("content-type", "").partition(";")[0].strip().lower()
            # A page of another site can post a form with the user's cookies, but not JSON. Under /v1 even an empty
            # form could approve something. The SDK's own clients do post nothing, with no type, from a page.
            could_decide = self.method == "POST" and "origin" in self.headers and self._is_ours
            if (body or could_decide) and kind != "application/json":
                raise Refused(415, "not_json", "Send the body as JSON, with `Content-Type: application/json`.")
            self.scope["counterfoil.body"] = await parsed(body)
        return self.scope["counterfoil.body"]


async def parsed(body: bytes) -> Any:
    return _parsed(body) if len(body) <= _SMALL_BODY else await asyncio.to_thread(_parsed, body)


def _parsed(body: bytes) -> Any:
    try:
        data = json.loads(body) if body else None
    except RecursionError:
        raise InvalidInput(f"The body is nested more than {limits.DEPTH} levels deep.", code="too_deep") from None
    except ValueError as error:
        raise InvalidInput(f"The body is not valid JSON: {error}", code="bad_json") from None
    # Numbers such as 1e9 grow when they are written out, so the size has been checked as it was sent.
    most = 4 * limits.BODY_BYTES
    if not isinstance(data, dict):
        return as_json(data, "The body", most)
    as_json(list(data), "A field's name", most)
    return {name: as_json(value, f"{name:.80}: It", most) for name, value in data.items()}
