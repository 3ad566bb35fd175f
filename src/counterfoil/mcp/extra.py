"""Says why the `mcp` extra cannot be used, and what to do about it."""

from functools import cache
from importlib import metadata

from counterfoil.core.errors import InvalidInput
from counterfoil.core.mcp_clash import CLASH

_INSTALL = "pip install 'fastmcp>=4.2,<4.3'"


def missing(what: str) -> InvalidInput:
    """Return the error for a feature that needs the extra. Installing that would break langchain-mcp-adapters."""
    cure = f"Install it with: {_INSTALL}"
    if _version_of("langchain-mcp-adapters") and not _has_version_2():
        cure = (
            f"{CLASH} Keep the adapters, and put effect(...) on their tools. Or replace them with mcp_tools, which "
            f"takes the same servers: pip uninstall langchain-mcp-adapters && {_INSTALL}"
        )
    return InvalidInput(f"{what} needs the mcp extra. {cure}", code="missing_extra")


def require(what: str) -> None:
    """Refuse to go on without version 2 of `mcp`. Much of version 1 would import, and fail only later."""
    if not _has_version_2():
        raise missing(what)


def _has_version_2() -> bool:
    return not (_version_of("mcp") or "0.").startswith(("0.", "1."))


@cache
def _version_of(name: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=name)), None)
