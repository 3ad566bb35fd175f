"""A PostgreSQL server of our own, on a port that the OS picks."""

import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest

from tests.support.service import eventually

POOLED_SESSIONS = 4
SPACED = "?options=-c%20work_mem%3D5MB%20-c%20jit%3Doff&application_name=a%20b%2Bc"


def find_binaries():
    """The folder that holds initdb and pg_ctl, or None."""
    on_path = shutil.which("initdb")
    folders = [Path(on_path).resolve().parent] if on_path else []
    folders += sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)  # Debian keeps them off PATH.
    return next((folder for folder in folders if (folder / "postgres").exists()), None)


def offers_pgvector(binaries):
    share = subprocess.check_output([binaries / "pg_config", "--sharedir"], text=True).strip()
    return Path(share, "extension", "vector.control").exists()


@contextmanager
def pgvector_binaries(*, may_install):
    """The folder of a PostgreSQL that has pgvector, or None. `may_install` lets micromamba fetch one for the block."""
    found = Path(os.environ["PGVECTOR_BIN"]) if "PGVECTOR_BIN" in os.environ else find_binaries()
    if found and (found / "pg_config").exists() and offers_pgvector(found):
        yield found
    elif may_install and shutil.which("micromamba"):
        with tempfile.TemporaryDirectory(prefix="counterfoil-pgvector-") as folder:
            os.chmod(folder, 0o755)
            create = ["micromamba", "create", "-qy", "-p", f"{folder}/env", "-c", "conda-forge"]
            subprocess.run([*create, "postgresql", "pgvector"], check=True, stdout=subprocess.DEVNULL)
            yield Path(folder, "env", "bin")
    else:
        yield None


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Postgres:
    def __init__(self, binaries=None, connections=200):
        self._connections = connections
        self._binaries = binaries or find_binaries()
        self._folder = Path(tempfile.mkdtemp(prefix="counterfoil-postgres-"))
        self.user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
        if self.user:
            shutil.chown(self._folder, self.user)
        self.port = free_port()

    def __enter__(self):
        self._run("initdb", "--auth=trust", "--username=test", "--encoding=UTF8", "--no-locale", "--no-sync")
        # It cleans up when its input closes, so the server ends with this process however that ends.
        script = 'cat; "$0" stop -D "$1/data" --mode=immediate; rm -rf "$1"'
        self._janitor = subprocess.Popen(
            ["sh", "-c", script, self._binaries / "pg_ctl", self._folder],
            user=self.user,
            cwd="/",
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.start()
        return self

    def __exit__(self, *_):
        self._janitor.communicate()

    def _run(self, program, *arguments):
        command = [self._binaries / program, "-D", self._folder / "data", *arguments]
        subprocess.run(command, user=self.user, cwd=self._folder, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories=''"
        options += f" -c max_connections={self._connections}"
        self._run("pg_ctl", "start", "--wait", "-l", self._folder / "log", "-o", options)

    def crash(self):
        self._run("pg_ctl", "stop", "--mode=immediate")

    def url(self, name="postgres", port=None):
        return f"postgresql://test@127.0.0.1:{port or self.port}/{name}"

    def execute(self, statement, database="postgres"):
        with psycopg.connect(self.url(database), autocommit=True) as connection:
            connection.execute(statement)

    def create(self, template="template0"):
        name = f"test_{uuid.uuid4().hex}"
        self.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
        return name

    def drop(self, name):
        self.execute(f"DROP DATABASE {name} WITH (FORCE)")

    def cut_connections(self):
        self.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname LIKE 'test%'")


@contextmanager
def pgbouncer(server):
    """In transaction mode, with far fewer sessions than its clients have connections. Gives its port."""
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("PgBouncer is not installed.")
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        Path(folder, "ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={server.port} user=test\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
            f"listen_port = {port}\nunix_socket_dir =\nauth_type = any\n"
            f"pool_mode = transaction\ndefault_pool_size = {POOLED_SESSIONS}\n"
        )
        with subprocess.Popen([program, f"{folder}/ini"], user=server.user, stderr=subprocess.DEVNULL) as process:
            try:
                eventually(lambda: _is_listening(port))
                yield port
            finally:
                process.kill()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
