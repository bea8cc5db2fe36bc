"""Fixtures for the tests of experiments."""

import pytest

from tests.experiments.helpers import set_up_tenant
from tests.experiments.scripted_app import ScriptedApp
from tests.harness.apps import serve_app_in_thread


@pytest.fixture(scope="package", autouse=True)
def package_scripted_app(endpoint_ports):
    """The application behind the endpoint `scripted`. `scripted_app` resets it for each test."""
    scripted_app = ScriptedApp()
    with serve_app_in_thread(scripted_app, endpoint_ports["scripted"]):
        yield scripted_app


@pytest.fixture
def scripted_app(package_scripted_app):
    """The application behind the endpoint `scripted`, with no scripts and no recorded calls."""
    package_scripted_app.reset()
    yield package_scripted_app
    package_scripted_app.release_event.set()


@pytest.fixture
def planner_port(endpoint_ports):
    """The port of the endpoint `planner`."""
    return endpoint_ports["planner"]


@pytest.fixture
async def api(api):
    """A client of a new tenant that has the feedback type `quality` and the judge `echo`."""
    return await set_up_tenant(api)
