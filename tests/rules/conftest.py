"""Fixtures for the tests of rules."""

import pytest

from tests.stubs.collector import run_collector


@pytest.fixture(scope="package")
def collector():
    """The collector that receives the server's spans."""
    with run_collector() as collector:
        yield collector


@pytest.fixture(scope="package")
def server(launch_server, session_stub, collector):
    """A separate server whose two worker processes, `server.workers`, a test may replace."""
    tables = [
        session_stub.build_config("small", max_output_tokens=100),
        session_stub.build_config("narrow", max_concurrency=4),
        session_stub.build_config("unpriced", input_price=None, output_price=None),
        session_stub.build_config("decider", "typesafe"),
    ]
    env = session_stub.env | {
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{collector.url}/v1/traces",
        "OTEL_BSP_SCHEDULE_DELAY": "200",
        "OTEL_TRACES_SAMPLER": "parentbased_always_off",
    }
    with launch_server(config="".join(tables), env=env, with_worker=False) as server:
        server.workers = [server.start_worker(), server.start_worker()]
        yield server


@pytest.fixture
def slow_call_release(stub, release_event):
    """An event. Until it is set, the stub blocks each call whose prompt contains "slow"."""

    async def block_slow_call(call):
        if "slow" in call.prompt:
            await release_event.wait_async()

    stub.script = block_slow_call
    return release_event
