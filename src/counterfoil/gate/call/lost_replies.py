"""Tells a service's refusal from a lost reply, by an error and the errors that led to it.

A client's base error covers its timeouts too, and `except Exception` covers everything. So neither `declines` nor a
`Declined` is taken at its word when there is a timeout, a lost connection or a server error behind it.

Clients' errors are known by name, since none of the clients has to be installed.

The signs are a timeout, a lost connection, an unreadable reply, HTTP 5xx or 408, a 409 about an idempotency key, and
any error that botocore got on a retry of its own. A mail server's 5xx is a refusal. If the connection was never made,
or an SMTP session broke before the mail's text, the body's own word stands. This is tested with Stripe, botocore,
OpenAI, requests, httpx, aiohttp, urllib, smtplib and psycopg.
"""

import errno
import re
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus

_LOST = re.compile(
    r"Time[dD]?[oO]ut|DeadlineExceeded|^CancelledError$|^(Max)?RetryError$"
    r"|Connection(Error|Exception|Closed|Lost|Reset|Failure)|Disconnected|NetworkError|ProtocolError|ProxyError"
    r"|^SSLError$|^HTTPClientError$|^BadStatusLine$|IncompleteRead|ChunkedEncodingError|ClientPayloadError"
    r"|InternalServerError|ServiceUnavailable|BadGateway"
    r"|DecodingError$|^ContentTypeError$|^ResponseParserError$|ResponseValidationError$|^NoOutcome$"
)
_LOST_IN_WORDS = re.compile(
    r"time[d ]*out|deadline.?exceeded|ECONN(RESET|ABORTED)|EPIPE\b|broken pipe|hang up|disconnected|fetch failed"
    r"|connection.?(error|reset|closed|lost|aborted|broken)|(closed|lost)( the)? connection|network.?error"
    r"|server.?error|bad.?gateway|service.?unavailable|\b(http|status|code|error)\W{1,3}5(0[0-4]|2\d)\b",
    re.IGNORECASE,
)
_LOST_ERRNOS = (errno.ENETDOWN, errno.ENETUNREACH, errno.ENETRESET, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENOTCONN)
_LOST_GRPC_CODES = ("CANCELLED", "UNKNOWN", "DEADLINE_EXCEEDED", "INTERNAL", "UNAVAILABLE", "DATA_LOSS")

_NEVER_CONNECTED = {
    *("ConnectionRefusedError", "gaierror", "SSLCertVerificationError"),
    *("ConnectError", "ConnectTimeout", "PoolTimeout"),  # httpx and requests
    *("ConnectTimeoutError", "EndpointConnectionError"),  # urllib3 and botocore
    *("ClientConnectorError", "ConnectionTimeoutError"),  # aiohttp
}
# The standard library raises the same types before a request as during one. The function that raised tells which.
_BEFORE_THE_REQUEST = {
    "socket": ("create_connection",),
    "ssl": ("do_handshake",),
    "smtplib": ("connect", "ehlo", "helo", "starttls", "login", "mail", "rcpt"),
}
# Clients put these around any trouble with a connection, so the error inside says which it was.
_WRAPPERS = ("ConnectionError", "APIConnectionError", "APITimeoutError", "MaxRetryError", "SSLError", "ProxyError")

# These turn away the request at hand, whatever became of an earlier one.
_SILENT_ON_EARLIER = (401, 403, 404, 409, 429)


@dataclass(frozen=True)
class Trouble:
    """A sign that an error is not the service's answer."""

    what: str
    """A type's name or a status. It never quotes an error, whose text may hold a secret."""
    may_have_arrived: bool = True


def trouble_behind(
    error: BaseException, *, unrelated: BaseException | None = None, of_earlier_attempt: bool = False
) -> Trouble | None:
    """Return the gravest sign of a lost reply in an error and its chain, or None if it can be an answer.

    `unrelated` is what the caller was already handling, which Python chains to every error raised meanwhile.
    `of_earlier_attempt` is for a lookup or a resend, whose error would have to settle what another request did.
    """
    found: list[Trouble] = []
    seen, pending = {id(unrelated)} - {id(error)}, [error]
    while pending:
        if id(link := pending.pop()) in seen:
            continue
        seen.add(id(link))
        inner = [it for it in inner_errors(link) if it is not unrelated]
        if _never_connected(link):
            found.append(Trouble(type(link).__name__, may_have_arrived=False))
            # The socket's error inside is this same one. Behind that may lie an earlier one.
            if not _is_standard(link):
                inner = [behind for it in inner for behind in (inner_errors(it) if _is_standard(it) else [it])]
                inner = [it for it in inner if not _is_cancellation(it)]
        elif what := _by_status(link, of_earlier_attempt) or _by_type(link):
            is_wrapper = type(link).__name__ in _WRAPPERS and not _is_standard(link)
            found.append(Trouble(what, may_have_arrived=not (is_wrapper and _wraps_failure_to_connect(link))))
        if "TimeoutError" in _names(link):  # It is how an async timeout works.
            inner = [it for it in inner if not _is_cancellation(it)]
        pending += inner
    return max(found, key=lambda it: it.may_have_arrived, default=None)


def tells_of_lost_reply(text: str) -> bool:
    """Return whether a message speaks of a timeout, a lost connection or a server error.

    This is for an error that was raised in another process, and of which only the text has come.
    """
    return _LOST_IN_WORDS.search(text) is not None


def inner_errors(error: BaseException) -> list[BaseException]:
    """Return those that it holds or came of. `from None` only hides one from the traceback, so that counts too."""
    held = [error.__cause__, error.__context__, *error.args, *vars(error).values()]
    if isinstance(error, BaseExceptionGroup):
        held += error.exceptions
    return [it for it in held if isinstance(it, BaseException)]


def errors_in(error: BaseException, unrelated: BaseException | None = None) -> Iterator[BaseException]:
    """Yield an error and all those behind it, each once. It does not go on through `unrelated`."""
    seen, pending = {id(unrelated)} - {id(error)}, [error]
    while pending:
        if id(link := pending.pop()) not in seen:
            seen.add(id(link))
            yield link
            pending += inner_errors(link)


def _wraps_failure_to_connect(wrapper: BaseException) -> bool:
    seen, pending = {id(wrapper)}, inner_errors(wrapper)
    while pending:
        if _never_connected(link := pending.pop()):
            return True
        if id(link) not in seen and type(link).__name__ in _WRAPPERS:
            seen.add(id(link))
            pending += inner_errors(link)
    return False


def _names(error: BaseException) -> list[str]:
    return [kind.__name__ for kind in type(error).__mro__]


def _package(error: BaseException) -> str:
    return type(error).__module__.partition(".")[0]


def _is_standard(error: BaseException) -> bool:
    return _package(error) in sys.stdlib_module_names and _package(error) != "smtplib"


def _is_cancellation(error: BaseException) -> bool:
    return type(error).__name__ == "CancelledError"


def _functions(error: BaseException) -> Iterator[tuple[str, str]]:
    """Yield the module and name of each function that it has passed through."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        yield frame.f_globals.get("__name__", ""), frame.f_code.co_name


def _never_connected(error: BaseException) -> bool:
    if not _NEVER_CONNECTED.isdisjoint(_names(error)):
        return True
    is_early = any(function in _BEFORE_THE_REQUEST.get(module, ()) for module, function in _functions(error))
    return is_early and _by_type(error) is not None


def _by_type(error: BaseException) -> str | None:
    names = _names(error)
    if "RpcError" in names:
        with suppress(Exception):
            code: str = error.code().name  # type: ignore[attr-defined]
            return f"gRPC {code}" if code in _LOST_GRPC_CODES else None
    if "OperationalError" in names and _package(error).startswith("psycopg"):
        state = _attribute(error, "sqlstate") or _attribute(error, "pgcode")
        is_lost = state is None or str(state).startswith(("08", "57P"))
    elif "JSONDecodeError" in names:  # Of a reply, and not of an argument that the body was reading.
        is_lost = any(function == "json" for _, function in _functions(error))
    else:
        is_lost = (
            any(map(_LOST.search, names))
            or (isinstance(error, OSError) and error.errno in _LOST_ERRNOS)
            or names[0] == "SMTPResponseException"  # A refusal is a subclass. This is a bad goodbye, after the mail.
        )
    return names[0] if is_lost else None


def _by_status(error: BaseException, of_earlier_attempt: bool) -> str | None:
    response = _attribute(error, "response")
    metadata = response.get("ResponseMetadata") if isinstance(response, Mapping) else None
    if isinstance(metadata, Mapping):  # botocore's
        if metadata.get("RetryAttempts"):
            return "an earlier try of the client's own"
        status = metadata.get("HTTPStatusCode")
    else:
        holders = (error, response, _attribute(error, "resp"), *error.args)
        status = next(filter(None, map(_status_of, holders)), None)
    if not isinstance(status, int):
        return None
    is_lost = (
        status >= HTTPStatus.INTERNAL_SERVER_ERROR
        or status == HTTPStatus.REQUEST_TIMEOUT
        or (status == HTTPStatus.CONFLICT and _speaks_of_idempotency(error))
        or (status < HTTPStatus.MULTIPLE_CHOICES and isinstance(error.__context__, ValueError))  # It could not be read.
        or (of_earlier_attempt and status in _SILENT_ON_EARLIER)
    )
    return f"HTTP {status}" if is_lost else None


def _speaks_of_idempotency(error: BaseException) -> bool:
    """Return whether a conflict is over the key, which means that an earlier try is still under way."""
    texts = (error, _attribute(error, "http_body"), _attribute(_attribute(error, "response"), "text"))
    return any("idempoten" in str(text).lower() for text in texts)


def _status_of(holder: object) -> int | None:
    for name in ("status_code", "http_status", "status", "code"):
        status = _attribute(holder, name)
        # A `code` may be another protocol's, such as SMTP's 550.
        highest = HTTPStatus.NETWORK_AUTHENTICATION_REQUIRED if name == "code" else 599
        if isinstance(status, int) and HTTPStatus.OK <= status <= highest:
            return int(status)
    return None


def _attribute(holder: object, name: str) -> object:
    try:
        return getattr(holder, name, None)
    except Exception:  # A property of somebody else's.
        return None
