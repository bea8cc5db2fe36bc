"""An in-process `Service` on a database that no worker uses."""

import pytest

from app.service import open_service
from app.settings import Settings
from tests.harness.servers import create_database


@pytest.fixture(scope="package")
def database_url(postgres):
    return create_database(postgres, "template1")


@pytest.fixture
async def service(database_url):
    async with open_service(Settings(pool_size=4, poll_interval=0.05), database_url) as service:
        yield service
