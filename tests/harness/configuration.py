"""The configuration of the server that most tests share."""

import socket
from contextlib import ExitStack, contextmanager

from tests.harness.endpoints import ENDPOINT_ENV, build_endpoint_config

ENDPOINT_PATHS = {"app": "/evaluation", "planner": "/evaluation", "scripted": ""}
"""The URL path of each endpoint. A test serves its own application on the endpoint's port."""

POOLED_TENANTS = [f"mirrored-{index}" for index in range(24)]
"""Tenants with a Langfuse project, each of which is given to one test."""

NAMED_TENANTS = ["acme", "globex", "sync-source", "sync-other", "rebuilt", "mirrored"]
"""Tenants with a Langfuse project, each of which one test module uses by name."""

SHORT_LEASE_ENV = {"EVALR_LEASE_DURATION": "3"}
"""For a test that kills its only worker and waits for that worker's leases to expire."""


@contextmanager
def reserve_endpoint_ports():
    """Yield a loopback port for each endpoint.

    Each port stays bound but not listening, so the kernel assigns it to no other socket,
    connections are refused, and a test can still listen on it with `SO_REUSEADDR`.
    """
    with ExitStack() as exit_stack:
        ports = {}
        for name in ENDPOINT_PATHS:
            reservation = exit_stack.enter_context(socket.socket())
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reservation.bind(("127.0.0.1", 0))
            ports[name] = reservation.getsockname()[1]
        yield ports


def build_server_options(stub, langfuse, endpoint_ports):
    """Return the `config` and `env` of a server with all stub models, endpoints and projects."""
    tables = [
        *(stub.build_config(name) for name in ("small", "large", "agent", "judge")),
        stub.build_config("claude", "anthropic"),
        stub.build_config("jev", "typesafe"),
        stub.build_config("narrow", max_input_tokens=1000, max_concurrency=3),
        stub.build_config("wide", max_concurrency=200),
        stub.build_config("unpriced", input_price=None, output_price=None),
        stub.build_config("locked", api_key_env="WRONG_KEY"),
        stub.build_config("locked-jev", "typesafe", api_key_env="WRONG_KEY"),
        stub.build_config("private", tenants=["someone-else"]),
        *(
            build_endpoint_config(name, f"http://127.0.0.1:{endpoint_ports[name]}{path}")
            for name, path in ENDPOINT_PATHS.items()
        ),
        langfuse.config,
    ]
    env = stub.env | langfuse.env | ENDPOINT_ENV | {"WRONG_KEY": "sk-wrong-0123456789"}
    return {"config": "\n".join(tables), "env": env}
