"""Filling in `${...}` in one server's entry, as Claude Code, Cursor and VS Code do.

`${NAME}`, `${env:NAME}` and `${NAME:-default}` come from the environment, and `${input:api-key}` from
`MCP_INPUT_API_KEY` or the input's default. The editors' names for folders work too, but `${config:...}` and
`${command:...}` do not.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# Anything else in `${...}`, such as `${1%.txt}`, may be meant for a shell, and is left.
_VARIABLE = re.compile(
    r"\$\{(?:(?P<kind>input|config|command|workspaceFolder):(?P<id>[^-}][^}]*)"
    r"|(?P<env>env:)?(?P<name>[\w()]+|/)(?::-(?P<default>(?:\$\{[^{}]*\}|[^}])*))?)\}"
)
_EDITORS_FOLDERS = (".vscode", ".cursor")


def workspace_of(file: Path | None) -> Path:
    """Return the folder of the project that a file belongs to. A user's own `~/.cursor/mcp.json` serves any project."""
    if file is None or file.parent == Path(os.path.expanduser("~/.cursor")):
        return Path.cwd()
    return file.parent.parent if file.parent.name in _EDITORS_FOLDERS else file.parent


class Variables:
    def __init__(self, workspace: Path, inputs: Mapping[str, Mapping[str, Any]]) -> None:
        self.workspace, self._inputs = workspace, inputs
        self._predefined = {
            **dict.fromkeys(("workspaceFolder", "workspaceRoot"), str(workspace)),
            **dict.fromkeys(("pathSeparator", "/"), os.sep),
            "workspaceFolderBasename": workspace.name,
            "userHome": os.path.expanduser("~"),
        }
        self.used: dict[str, str] = {}
        """The values that were taken from the environment or from defaults, by variable."""
        self.passwords: list[str] = []
        self.lacking: dict[str, None] = {}
        """What could not be filled in, each as words that follow "needs"."""

    def expanded(self, text: str | Path) -> str:
        return _VARIABLE.sub(self._value, str(text))

    def path(self, text: str | Path) -> Path:
        return self.workspace / os.path.expanduser(self.expanded(text))

    def _value(self, found: re.Match[str]) -> str:
        name, default = found["name"], found["default"]
        if found["kind"] == "input":
            return self._input(found["id"])
        if found["kind"]:
            self.lacking[f"{found[0]}, which only an editor can fill in. Use ${{NAME}} from the environment"] = None
            return ""
        if name in self._predefined and not found["env"]:
            return self._predefined[name]
        if name in ("CLAUDE_PROJECT_DIR", "CLAUDE_PLUGIN_ROOT") and not os.environ.get(name):
            return str(self.workspace)
        if not os.environ.get(name) and default is None:
            self.lacking[f"${name}, which is not set"] = None
        self.used[name] = os.environ.get(name) or self.expanded(default or "")
        return self.used[name]

    def _input(self, id: str) -> str:
        """Return what VS Code would prompt for. The prefix keeps `${input:path}` from being given `$PATH`."""
        name, declared = "MCP_INPUT_" + re.sub(r"[^A-Z0-9]", "_", id.upper()), self._inputs.get(id, {})
        value = os.environ.get(name, declared.get("default"))
        if not isinstance(value, str):
            self.lacking[f"${{input:{id}}}, for which nobody can be prompted. Set ${name}"] = None
            return ""
        self.passwords += [value] if declared.get("password") else []
        self.used[name] = value
        return value
