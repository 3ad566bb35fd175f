"""The airline's client. It makes each request once: a retry hidden in here would void the whole check."""

import json
from contextlib import closing
from dataclasses import asdict, dataclass
from http.client import HTTPConnection
from typing import Any

from conformance.airline.recordings import Write


@dataclass(frozen=True)
class Airline:
    port: int

    def write(self, write: Write, key: str) -> str:
        result: str | None = self.ask("write", write=asdict(write), key=key, ticket=self.ask("ticket", key=key))
        if result is None:
            raise ConnectionError(f"The airline gave no result for {write}.")
        return result

    def outcome(self, key: str) -> str | None:
        """The result of the write with this key. None is final: no attempt made so far can still land."""
        result: str | None = self.ask("outcome", key=key)
        return result

    def ask(self, verb: str, **fields: Any) -> Any:
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("POST", f"/{verb}", json.dumps(fields).encode())
            return json.load(connection.getresponse())
