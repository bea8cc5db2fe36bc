"""A separate Postgres that the fault tests may kill and suspend."""

import signal
from contextlib import contextmanager, suppress

import psutil
import pytest

from app.db.embedded import run_embedded_postgres
from app.db.migrations import migrate_database
from tests.harness.concurrency import call_in_thread, wait_until
from tests.harness.servers import create_database


class DisposablePostgres:
    """Fault injection for an embedded Postgres."""

    def __init__(self, data_dir, url):
        self._pid_file, self._url = data_dir / "postgres" / "postmaster.pid", url

    def create_database(self):
        """Create a migrated database and return its URL."""
        return create_database(self._url, "template1")

    async def crash(self):
        """Kill all Postgres processes, and wait until the supervisor has restarted Postgres."""
        with self.suspend_processes() as postgres_processes:
            for process in postgres_processes:
                process.kill()

        def has_restarted():
            with suppress(FileNotFoundError, IndexError):
                lines = self._pid_file.read_text().splitlines()
                return int(lines[0]) != postgres_processes[0].pid and lines[7].strip() == "ready"

        await wait_until(has_restarted)

    @contextmanager
    def suspend_processes(self):
        """Suspend all Postgres processes and yield them. Connections stay open but unresponsive."""
        postmaster = psutil.Process(int(self._pid_file.read_text().split()[0]))
        postmaster.suspend()
        postgres_processes = [postmaster, *postmaster.children()]
        _send_signal(postgres_processes, signal.SIGSTOP)
        try:
            yield postgres_processes
        finally:
            _send_signal(postgres_processes, signal.SIGCONT)


def _send_signal(processes, signum):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signum)


@pytest.fixture(scope="package")
def disposable_postgres(tmp_path_factory):
    """A running `DisposablePostgres`."""
    data_dir = tmp_path_factory.mktemp("disposable-postgres")
    with run_embedded_postgres(data_dir) as url:
        call_in_thread(migrate_database, url.replace("/postgres?", "/template1?"))
        yield DisposablePostgres(data_dir, url)
