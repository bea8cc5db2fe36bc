"""`evalr-server serve`, `worker`, `migrate` and `openapi`"""

import gc
import os
import signal
import socket
import subprocess
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Annotated, Any, override

import typer

from app.base.errors import ConfigurationError
from app.base.logs import configure_logging
from app.base.processes import build_child_options, build_module_command, supervise_process
from app.cli.database import provide_migrated_database, run_transaction
from app.config import load_config
from app.integrations.opentelemetry import configure_exporters, validate_exporter_protocols
from app.settings import Settings, read_settings

commands = typer.Typer()


@commands.command("serve")
def run_server(
    host: str = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    worker: Annotated[bool, typer.Option(help="Run a worker process too.")] = True,
) -> None:
    """Migrate the database, then run the API and a worker."""
    settings = _initialize_process()
    with (
        suppress(KeyboardInterrupt),
        _open_listener(host, port) as listener,
        provide_migrated_database(settings) as url,
        _supervise_worker(url) if worker else nullcontext(),
    ):
        _serve_api(settings, url, listener)


@commands.command("worker")
def start_worker() -> None:
    """Run a worker: it indexes logs, judges turns and runs jobs."""
    import uvloop

    settings = _initialize_process()
    with suppress(KeyboardInterrupt), provide_migrated_database(settings) as url:
        from app.worker import run_worker

        configure_exporters()
        uvloop.run(run_worker(settings, url))


@commands.command("migrate")
def apply_migrations() -> None:
    """Apply any pending migrations. The other commands do this too."""
    with provide_migrated_database(read_settings(), exclusive=True):
        print("The database is up to date.")


@commands.command("openapi")
def print_openapi() -> None:
    """Print the OpenAPI document."""
    from app.http.openapi import format_compact_json
    from app.main import create_app

    print(format_compact_json(create_app(read_settings(), "").openapi()))


def _initialize_process() -> Settings:
    """Validate the configuration before anything starts, and set up logging and signals."""
    gc.set_threshold(50_000)  # Imports and batches allocate many objects, but few cycles.
    settings = read_settings()
    load_config(settings.config)
    validate_exporter_protocols()
    configure_logging(settings.log_level)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # An orderly stop, like Ctrl-C.
    return settings


def _open_listener(host: str, port: int) -> socket.socket:
    """Return a TCP socket that listens on `host` and `port`, or raise `ConfigurationError`."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
        raise ConfigurationError(f"cannot listen on {host}:{port}: {cause}") from None


def _supervise_worker(url: str) -> AbstractContextManager[object]:
    """Run a worker process on the database `url` for the block, restarting it if it dies."""

    def spawn_worker() -> subprocess.Popen[Any]:
        return subprocess.Popen(
            build_module_command("app", "worker"),
            env={**os.environ, "EVALR_DATABASE_URL": url},
            **build_child_options(signal.SIGTERM),
        )

    return supervise_process("The worker", spawn_worker, signal.SIGTERM)


def _serve_api(settings: Settings, url: str, listener: socket.socket) -> None:
    """Run the API with uvicorn on `listener` and the database `url`, until a signal stops it."""
    import uvicorn

    from app.main import create_app

    configure_exporters()
    app = create_app(settings, url)

    class Server(uvicorn.Server):
        @override
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            app.state.service.notifier.is_shutting_down = True
            await super().shutdown(sockets)

    config = uvicorn.Config(
        app,
        ws="none",
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=10,
        timeout_keep_alive=65,
    )
    gc.freeze()  # Imported objects are permanent, so collections need not traverse them.
    _print_address_and_key(settings, url, listener)
    Server(config).run([listener])


def _print_address_and_key(settings: Settings, url: str, listener: socket.socket) -> None:
    """Print the API's address, and create and print the first key if there is none."""
    from app.auth.queries import ensure_first_key

    configured_key = settings.api_key.get_secret_value() if settings.api_key else None
    key = run_transaction(url, lambda conn: ensure_first_key(conn, configured_key))
    host, port = listener.getsockname()[:2]
    address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    lines = [f"evalr-server is listening on {address}"]
    if key:
        # Browsers do not send the fragment, so the key reaches no server's log.
        lines += [f"API key (shown only this once): {key}", f"Dashboard: {address}/#key={key}"]
    print("\n".join(lines), flush=True)
