"""Fixtures for the tests of scores."""

import pytest

from tests.harness.configuration import POOLED_TENANTS
from tests.harness.servers import PROCESS_TIMEOUT_SECONDS


@pytest.fixture(scope="package")
def server(server):
    """The shared server, with a second worker while these tests run."""
    worker = server.start_worker()
    yield server
    worker.terminate()
    worker.wait(PROCESS_TIMEOUT_SECONDS)


@pytest.fixture(scope="session")
def unused_projects(langfuse):
    """An iterator over the Langfuse projects that no test has used."""
    return (langfuse.projects[tenant] for tenant in POOLED_TENANTS)


@pytest.fixture
def project(unused_projects):
    """An unused Langfuse project."""
    return next(unused_projects)


@pytest.fixture
async def mirrored_api(server, project):
    """A client of the tenant whose scores are mirrored to `project`."""
    async with server.create_client(project.tenant) as api:
        yield api
