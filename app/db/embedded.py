"""An embedded Postgres: no TCP, a socket in a private directory, and never run as root."""

import fcntl
import hashlib
import os
import shutil
import signal
import stat
import subprocess
import sys
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

from app.base.errors import ConfigurationError
from app.base.processes import build_child_options, supervise_process
from app.db.postgres_user import get_postgres_bin_directory, open_cluster

START_TIMEOUT_SECONDS = 600
"""Long enough for crash recovery."""

_FAST_SHUTDOWN = signal.SIGINT
_SERVER_SETTINGS = {
    "listen_addresses": "",
    "max_wal_size": "4GB",
    "work_mem": "32MB",
    "random_page_cost": "1.1",
    "log_error_verbosity": "terse",  # The details of an error quote rows.
    "log_min_error_statement": "panic",
    "log_checkpoints": "off",
    # Parallel queries would outgrow a container's /dev/shm.
    "dynamic_shared_memory_type": "sysv" if sys.platform == "linux" else "posix",
}


@contextmanager
def run_embedded_postgres(
    data_dir: Path, *, exclusive: bool = False, initialize: Callable[[str], None] | None = None
) -> Generator[str]:
    """Yield the URL of the Postgres in `data_dir`, starting it unless another process runs it.

    If this call starts it with `exclusive`, other processes wait until it stops and then start
    their own. A new cluster takes its final name only after `initialize(url)` has returned.
    """
    cluster = data_dir.absolute() / "postgres"
    with ExitStack() as stack:
        try:
            data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            startup_lock = stack.enter_context((data_dir / "gate.lock").open("w"))
            owner_lock = stack.enter_context((data_dir / "owner.lock").open("w"))
            fcntl.flock(startup_lock, fcntl.LOCK_EX)
            try:
                fcntl.flock(owner_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                url, exclusive = _wait_until_ready(cluster), False
            else:
                if not cluster.exists():
                    _create_cluster(cluster, initialize)
                url = stack.enter_context(_run_postgres(cluster))
        except OSError as error:
            path = error.filename or data_dir
            raise ConfigurationError(
                f"EVALR_DATA_DIR: cannot use {path}: {error.strerror}"
            ) from None
        if not exclusive:
            fcntl.flock(startup_lock, fcntl.LOCK_UN)
        yield url


@contextmanager
def _run_postgres(cluster: Path) -> Generator[str]:
    """Run Postgres on `cluster` until the block exits, restarting it if it dies. Yield its URL."""
    cluster.chmod(0o700)  # Postgres requires this mode, which a copy or a volume may lack.
    with (
        open_cluster(cluster) as (path, user_options),
        _create_socket_directory(cluster) as socket_directory,
    ):
        options = [f"--{name}={value}" for name, value in _SERVER_SETTINGS.items()]
        command = [
            get_postgres_bin_directory() / "postgres",
            "-D",
            path,
            "-k",
            socket_directory,
            "-p",
            "5432",
        ]

        def start_postgres() -> subprocess.Popen[Any]:
            with (
                cluster.with_name("postgres.log").open("ab") as log,
                cluster.with_name("postgres.lock").open("w") as lock,
            ):
                # Every Postgres process inherits this lock, so acquiring it proves that none runs.
                # The pid in Postgres's own lock files may be another process's after a reboot.
                fcntl.flock(lock, fcntl.LOCK_EX)
                for stale in (cluster / "postmaster.pid", *socket_directory.iterdir()):
                    stale.unlink(missing_ok=True)
                inherited = {"pass_fds": [lock.fileno(), *user_options.get("pass_fds", ())]}
                process_options: dict[str, Any] = (
                    user_options | inherited | build_child_options(_FAST_SHUTDOWN)
                )
                return subprocess.Popen(
                    [*command, *options], stdout=log, stderr=log, **process_options
                )

        with supervise_process("Postgres", start_postgres, _FAST_SHUTDOWN) as process:
            yield _wait_until_ready(cluster, process)


def _create_cluster(cluster: Path, initialize: Callable[[str], None] | None) -> None:
    """Create the cluster under a temporary name and rename it, so that creation is atomic."""
    temporary_cluster = cluster.with_suffix(".new")
    with cluster.with_name("postgres.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        shutil.rmtree(temporary_cluster, ignore_errors=True)
        temporary_cluster.mkdir(mode=0o700)
        with open_cluster(temporary_cluster) as (path, user_options):
            options = ["--username=evalr", "--auth=trust", "--encoding=UTF8", "--locale=C"]
            result = subprocess.run(
                [get_postgres_bin_directory() / "initdb", *options, path],
                stdin=lock,  # It inherits the lock, so the next start waits for an orphan.
                capture_output=True,
                **user_options,
            )
    if result.returncode:
        raise ConfigurationError(
            f"Postgres could not be set up: {' '.join(result.stderr.decode().split())}"
        )
    if initialize:
        with _run_postgres(temporary_cluster) as url:
            initialize(url)
    temporary_cluster.rename(cluster)


@contextmanager
def _create_socket_directory(cluster: Path) -> Generator[Path]:
    """Create the socket's directory, whose path is short and the same after a restart."""
    user_directory = Path(f"/tmp/evalr-server-{os.geteuid()}")
    user_directory.mkdir(mode=0o700, exist_ok=True)
    status = user_directory.lstat()
    if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
        raise ConfigurationError(f"{user_directory} is not this user's directory; remove it")
    user_directory.chmod(0o711)
    directory = user_directory / hashlib.sha256(bytes(cluster.resolve())).hexdigest()[:16]
    directory.mkdir(mode=0o700, exist_ok=True)
    os.chown(directory, cluster.stat().st_uid, -1)
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def _wait_until_ready(cluster: Path, process: subprocess.Popen[Any] | None = None) -> str:
    """Wait until Postgres accepts connections, and return its URL."""
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while time.monotonic() < deadline and (process is None or process.poll() is None):
        try:
            lines = (cluster / "postmaster.pid").read_text().splitlines()
            if lines[7].strip() == "ready":
                return f"postgresql://evalr@/postgres?host={quote(lines[4])}&port=5432"
        except FileNotFoundError, IndexError:
            pass
        time.sleep(0.01)
    log = cluster.with_name("postgres.log")
    raise ConfigurationError(f"The embedded Postgres did not start; {log} says why")
