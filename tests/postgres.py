"""A real PostgreSQL server on the loopback interface, for tests and benchmarks."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

PROGRAMS = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=shutil.which("initdb"))
PROGRAMS = PROGRAMS and Path(PROGRAMS).parent
ABSENT = "PostgreSQL's server is not installed; on Debian, apt-get install postgresql"


class Server:
    """The user `postgres` needs no password, and every other user does. The log has every statement."""

    def __init__(self, port, log):
        self.port = port
        self.log = log

    def url(self, database, login="postgres"):
        return f"postgresql://{login}@127.0.0.1:{self.port}/{database}"

    def sql(self, database, script):
        """Run a script in psql, and return what it prints."""
        command = [PROGRAMS / "psql", "-XqAt", "-v", "ON_ERROR_STOP=1", self.url(database)]
        done = subprocess.run(command, input=script, text=True, capture_output=True, timeout=3600)
        assert not done.returncode, done.stderr
        return done.stdout.strip()

    def create(self, database, script):
        self.sql("postgres", f"CREATE DATABASE {database};\n\\c {database}\n{script}")
        return self.url(database)


@contextmanager
def running_server(parent=None):
    user = "postgres" if os.getuid() == 0 else None  # the server refuses to run as root
    with tempfile.TemporaryDirectory(dir=parent) as name:
        folder = Path(name)
        if user:
            shutil.chown(folder, user)
        data = folder / "data"
        create = [PROGRAMS / "initdb", "-D", data, "-U", "postgres", "-E", "UTF8", "--no-locale", "--no-sync"]
        subprocess.run(create, user=user, cwd=folder, check=True, capture_output=True, timeout=300)
        (data / "pg_hba.conf").write_text(
            "host all postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n"
        )
        with socket.create_server(("127.0.0.1", 0)) as holder:
            server = Server(holder.getsockname()[1], folder / "log")

        settings = ["listen_addresses=127.0.0.1", f"port={server.port}", "unix_socket_directories=", "fsync=off"]
        settings += ["autovacuum=off", "log_statement=all", "timezone=UTC", "jit=off"]
        start = [PROGRAMS / "postgres", "-D", data, *(f"--{setting}" for setting in settings)]
        with open(server.log, "w") as log, subprocess.Popen(start, user=user, cwd=folder, stderr=log) as process:
            try:
                deadline = time.monotonic() + 120
                while "ready to accept connections" not in server.log.read_text():
                    assert process.poll() is None and time.monotonic() < deadline, server.log.read_text()
                    time.sleep(0.02)
                yield server
            finally:
                process.send_signal(signal.SIGQUIT)
