"""Fixtures for the tests of judges."""

import pytest

from tests.judges.helpers import QUALITY_TYPE


@pytest.fixture
def endpoint_port(endpoint_ports):
    """The port of the endpoint `app`."""
    return endpoint_ports["app"]


@pytest.fixture
async def api(api):
    """A client of a new tenant that has the feedback type `quality`."""
    await api.request_json("PUT", "/feedback-types/quality", QUALITY_TYPE)
    return api
