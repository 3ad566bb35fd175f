"""A folder as an MCP server. Its rules hold for every client, because they are enforced here."""

from contextlib import suppress
from typing import Annotated

import folder
from fastmcp import FastMCP
from fastmcp.exceptions import ToolError
from pydantic import AfterValidator, BaseModel, Field

from counterfoil import Applied, NeverApplied, NotSeen, Principal, current, effect, govern

MOST_LISTED = 1000

RelativePath = Annotated[
    str,
    Field(max_length=500, description="From the root, such as notes/plan.md."),
    AfterValidator(lambda path: "/".join(folder.parts_of(path))),
]
Text = Annotated[str, AfterValidator(folder.within_limit)]
Glob = Annotated[str, Field(max_length=500, description="Such as notes/*.md. ** stands for any number of folders.")]


class Written(BaseModel):
    path: str
    bytes: int


class Listing(BaseModel):
    paths: list[str]
    left_out: int


folder.ROOT.mkdir(parents=True, exist_ok=True)
mcp = FastMCP("files")
govern(mcp)


def edition(path: str) -> tuple[str, str]:
    """Each version of a file is replaced once, so an approval does not carry over to a file that has changed.

    Where there is no file, each call is a new action: the name may have been written, and deleted, before.
    """
    version = None
    with suppress(folder.Refusal):
        version = folder.version(path)
    return path, version or current().run_id


def is_reachable(_: Principal, path: str) -> bool:
    """So that nobody is asked about a write through a link. The write itself does not rely on this."""
    try:
        folder.version(path)
    except folder.Refusal:
        return False
    return True


def find_write(path: str, content: str, overwrite: bool) -> Applied[Written] | NeverApplied | NotSeen:
    """Other text in the file may be newer than ours, so only a draft that is left shows that ours never landed."""
    with suppress(folder.Refusal):
        if folder.read(path) == content:
            return Applied(Written(path=path, bytes=len(content.encode())))
    return NeverApplied() if not overwrite or folder.has_draft(path, current().idempotency_key) else NotSeen()


# Approval hangs on the argument and not on whether the file exists, which could change after the check.
@mcp.tool
@effect(
    key=edition, authorize=is_reachable, approve=lambda overwrite: overwrite, lookup=find_write, declines=folder.Refusal
)
def write_file(path: RelativePath, content: Text, overwrite: bool = False) -> Written:
    """Write a text file, and any folders above it. Replacing a file needs `overwrite`, and a person's approval."""
    folder.write(path, content, current().idempotency_key, overwrite=overwrite)
    return Written(path=path, bytes=len(content.encode()))


@mcp.tool(annotations={"readOnlyHint": True})
def read_file(path: RelativePath) -> str:
    """Read a text file."""
    try:
        return folder.read(path)
    except folder.Refusal as refusal:
        raise ToolError(str(refusal)) from None


@mcp.tool(annotations={"readOnlyHint": True})
def list_files(glob: Glob = "**") -> Listing:
    """List the files whose paths fit a glob, in order."""
    try:
        paths = folder.matching(glob)
    except folder.Refusal as refusal:
        raise ToolError(str(refusal)) from None
    return Listing(paths=paths[:MOST_LISTED], left_out=len(paths[MOST_LISTED:]))


if __name__ == "__main__":
    mcp.run(show_banner=False)
