"""Each pytest process has one Postgres and one shared server. Each test has a new tenant.

Tests that kill or reconfigure processes start their own server with `launch_server`.
"""

import os
from contextlib import AsyncExitStack, aclosing, contextmanager

import pytest
from artifactr.workspace import InMemoryStorage, Workspaces

from app.db.embedded import run_embedded_postgres
from app.db.migrations import migrate_database
from evalr_connector import Connector
from tests.harness.applications import Application
from tests.harness.concurrency import CrossThreadEvent, call_in_thread
from tests.harness.configuration import (
    NAMED_TENANTS,
    POOLED_TENANTS,
    build_server_options,
    reserve_endpoint_ports,
)
from tests.harness.servers import ForkedServer, create_database, execute_sql
from tests.stubs.langfuse import run_langfuse_stub
from tests.stubs.models import ModelStub

LONGEST_DIRECTORIES = [
    "contract",
    "experiments",
    "faults",
    "privacy",
    "cli",
    "dashboard",
    "judges",
    "scores",
    "demo",
    "connector",
    "rules",
    "reviews",
]
"""These run first, in this order, so that the xdist processes finish at about the same time."""


@pytest.fixture(scope="session")
def postgres(tmp_path_factory):
    """The URL of an embedded Postgres whose `template1` database is migrated."""
    with run_embedded_postgres(tmp_path_factory.mktemp("postgres")) as url:
        execute_sql(url, "ALTER SYSTEM SET fsync = off")
        execute_sql(url, "SELECT pg_reload_conf()")
        call_in_thread(migrate_database, url.replace("/postgres?", "/template1?"))
        yield url


@pytest.fixture(scope="session")
def launch_server(postgres, tmp_path_factory):
    """A context manager that runs a `ForkedServer`, on a new database or on `database_url`.

    With `with_worker`, a worker is forked too. With `supervise_worker`, the API process starts it
    in a new interpreter instead, as in production, which takes seconds longer.
    """

    @contextmanager
    def launch(*, database_url=None, with_worker=True, supervise_worker=False, **options):
        url = database_url or create_database(postgres, "template1")
        directory = tmp_path_factory.mktemp("server")
        server = ForkedServer(directory, url, with_worker=supervise_worker, **options)
        try:
            if with_worker and not supervise_worker:
                server.start_worker()
            yield server.start()
        finally:
            server.stop()

    return launch


@pytest.fixture(scope="session")
def langfuse():
    """The Langfuse stub of the shared server."""
    with run_langfuse_stub() as langfuse:
        for tenant in (*NAMED_TENANTS, *POOLED_TENANTS):
            langfuse.add_project(tenant)
        yield langfuse


@pytest.fixture(scope="session")
def endpoint_ports():
    """The port of each endpoint of the shared server, by name."""
    with reserve_endpoint_ports() as ports:
        yield ports


@pytest.fixture(scope="session")
def server_options(session_stub, langfuse, endpoint_ports):
    """The `config` and `env` of the shared server."""
    return build_server_options(session_stub, langfuse, endpoint_ports)


@pytest.fixture(scope="session")
def server(launch_server, server_options):
    """The shared server, with one worker."""
    with launch_server(**server_options) as server:
        yield server


@pytest.fixture
async def api(server):
    """An admin client of a new tenant."""
    async with server.create_client() as api:
        yield api


@pytest.fixture
async def other_api(server):
    """An admin client of a second new tenant."""
    async with server.create_client() as api:
        yield api


@pytest.fixture(scope="session")
def session_stub():
    """The model stub of the shared server. Tests use `stub`, which resets it."""
    with ModelStub() as stub:
        yield stub


@pytest.fixture
def stub(session_stub):
    """The model stub, with no scripts and no recorded calls."""
    session_stub.reset()
    return session_stub


@pytest.fixture
def release_event():
    """An event that a stub's script can await to delay its response. It is set at teardown."""
    event = CrossThreadEvent()
    yield event
    event.set()


@pytest.fixture
async def exit_stack():
    """An `AsyncExitStack` that closes at teardown."""
    async with AsyncExitStack() as exit_stack:
        yield exit_stack


@pytest.fixture
def start_application(server, api, exit_stack):
    """A function that starts an `Application` whose connector's key has only the scope `ingest`.

    The application stops when the exit stack `scope` closes.
    """
    key = server.create_key(api.tenant, "ingest")

    async def start(storage=None, *, hooks=None, scope=exit_stack, **options):
        workspaces = Workspaces(storage or InMemoryStorage(), **(hooks or {}))
        options = {"url": api.url, "api_key": key, "poll_interval": 0.05} | options
        application = Application(workspaces, Connector(workspaces, **options))
        await scope.enter_async_context(application.connector)
        await scope.enter_async_context(aclosing(application.runner))
        return application

    return start


def pytest_configure(config):
    """Register the `slow` marker, and reduce the CPU time of child processes."""
    # Without cached bytecode, each process would compile all modules of `app` again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # OpenBLAS's idle threads spin, which takes CPU time from the other test processes.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    config.addinivalue_line("markers", "slow: kills or suspends processes and waits for recovery")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Order the directories, keep each in one xdist process, and mark the fault tests `slow`."""
    ranks = {name: index for index, name in enumerate(LONGEST_DIRECTORIES)}
    items.sort(key=lambda item: ranks.get(item.path.parent.name, len(ranks)))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(item.path.parent.name))
        if item.path.parent.name == "faults":
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Attach the end of the server's log to the report of a failed test."""
    report = yield
    if report.failed and (server := getattr(item, "funcargs", {}).get("server")):
        report.sections.append(("server log", server.log[-8000:]))
    return report
