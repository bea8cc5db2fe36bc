"""Fixtures for the tests of the OpenAPI document and the manual."""

import httpx
import pytest

from tests.contract.example_tenant import create_chat_app
from tests.contract.manual import PAGE_PATHS
from tests.harness.apps import serve_app_in_thread
from tests.harness.endpoints import ENDPOINT_ENV, build_endpoint_config
from tests.stubs.langfuse import run_langfuse_stub
from tests.stubs.models import ModelStub


@pytest.fixture(scope="package")
def server(launch_server):
    """A server with the models, endpoint and Langfuse projects that the manual names.

    It is not the shared server, because fuzzing leaves rules and jobs that keep calling models.
    """
    with (
        ModelStub() as stub,
        serve_app_in_thread(create_chat_app()) as url,
        run_langfuse_stub() as langfuse,
    ):
        for tenant in (*PAGE_PATHS, "fuzzed", "other"):
            langfuse.add_project(tenant)
        config = [
            stub.build_config("small"),
            stub.build_config("jev", "typesafe"),
            build_endpoint_config("chat-app", f"{url}/evaluation"),
            build_endpoint_config("moved", f"{url}/moved"),
            langfuse.config,
        ]
        env = stub.env | langfuse.env | ENDPOINT_ENV
        with launch_server(config="\n".join(config), env=env) as server:
            yield server


@pytest.fixture(scope="package")
def document(server):
    """The server's OpenAPI document."""
    return httpx.get(f"{server.url}/openapi.json", timeout=120).json()
