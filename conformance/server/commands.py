"""Running the programs that a check needs."""

import os
import subprocess
from pathlib import Path

# No client may find a key of the user's to send, or report to anyone.
ENV = {
    **{name: value for name, value in os.environ.items() if not name.startswith(("LANG", "COUNTERFOIL_"))},
    "LANG": "C.UTF-8",
    "LANGSMITH_TRACING": "false",
}


def run(folder: Path, *command: str | Path, seconds: float = 600, **env: str) -> str:
    done = subprocess.run(command, cwd=folder, env=ENV | env, capture_output=True, text=True, timeout=seconds)
    assert done.returncode == 0, (
        f"{' '.join(map(str, command))} exited with {done.returncode}.\n{done.stdout}{done.stderr}"
    )
    return done.stdout
