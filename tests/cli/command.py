"""Running the command in a process of its own."""

import hashlib
import json
import os
import re
import runpy
import shlex
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.support import processes


@dataclass
class Result:
    code: int
    out: str
    err: str

    def exits(self, code):
        assert self.code == code, self.out + self.err
        assert "Traceback (most" not in self.err
        return self

    def json(self, code=0):
        return json.loads(self.exits(code).out)

    def refuses(self, code, words):
        """With one line, and nothing else."""
        assert self.exits(code).out == ""
        [line] = self.err.splitlines()
        assert line.startswith("Error: ")
        assert words in line


def environment(**extra):
    ours = ("COUNTERFOIL_", "DESK_", "SHOP_", "FORCE_COLOR", "TTY_", "NO_COLOR")
    return {**{name: value for name, value in os.environ.items() if not name.startswith(ours)}, **extra}


def run_module(module, *arguments, cwd, stdin=b"", env=None):
    with tempfile.TemporaryDirectory() as folder:
        streams = [Path(folder, name) for name in ("in", "out", "err")]
        for stream, content in zip(streams, (stdin, b"", b""), strict=True):
            stream.write_bytes(content)
        job = module, list(map(str, arguments)), cwd, environment(**env or {}), streams
        process = processes.context.Process(target=_main, args=job)
        process.start()
        process.join(90)
        process.kill()
        process.join()
        return Result(process.exitcode, *(stream.read_text("utf-8") for stream in streams[1:]))


def _main(module, arguments, cwd, env, streams):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job inherits it ignored.
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for number, stream in enumerate(streams):
        os.dup2(os.open(stream, os.O_RDWR), number)
    sys.stdin, sys.argv = os.fdopen(os.dup(0)), [module, *arguments]
    runpy.run_module(module, run_name="__main__")


def python(*arguments, cwd, env=None):
    """A new interpreter, with nothing imported."""
    done = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=environment(**env or {}), capture_output=True, text=True, timeout=150
    )
    return Result(done.returncode, done.stdout, done.stderr)


class Project:
    def __init__(self, root):
        self.root, self.env = root, {}

    def __call__(self, *arguments, cwd=".", stdin=b"", **env):
        return run_module("counterfoil", *arguments, cwd=self.root / cwd, stdin=stdin, env={**self.env, **env})

    def write(self, name, content):
        file = self.root / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else content.encode())

    def configure(self, target="./graph.py:graph", **keys):
        self.write("langgraph.json", json.dumps({"graphs": {"main": target}, **keys}))

    def policy(self, name="policy.yaml", **modes):
        """The first mode is the file's own. Returns the hash of each."""
        self.write(name, json.dumps({"mode": next(iter(modes)), "policies": modes}))
        return {mode: hash_of(data) for mode, data in modes.items()}

    def start(self, *arguments, code=3, **state):
        return self("run", "--json", "--input", json.dumps(state), *arguments).json(code)

    def sent(self):
        """What the sample graph's effect has sent."""
        file = self.root / "sent.jsonl"
        return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []

    def files(self):
        return {file: file.read_bytes() for file in self.root.rglob("*") if _is_content(file)}


def hash_of(policy):
    return hashlib.sha256(
        json.dumps(policy, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()
    ).hexdigest()


def suggested(result, verb):
    """Return the one such command that was printed with no blank to fill in."""
    [line] = (it for it in re.findall(rf"counterfoil ({verb} .*)", result.out) if "NAME=VALUE" not in it)
    return shlex.split(line)


def _is_content(file):
    return file.is_file() and file.suffix != ".pyc"
