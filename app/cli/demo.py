"""`evalr-server demo`"""

import asyncio
import signal
from contextlib import suppress
from typing import Annotated

import typer

commands = typer.Typer()

WELCOME = """\
This demo runs a service of its own and a real artifactr application, on this machine alone.
Its people and its agent are simulated: no model is called, and every rating is made up.
"""


@commands.command("demo")
def run_demo(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 0,
    visits: Annotated[int, typer.Option(min=2, max=200, help="Threads per day of history.")] = 14,
    stay: Annotated[
        bool, typer.Option("--stay/--exit", help="Keep running once the loop is shown.")
    ] = True,
) -> None:
    """Show the whole loop offline, with simulated people and a scripted agent."""
    from app.demo.environment import start_environment

    typer.echo(WELCOME)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` ignores SIGINT.
    for signal_number in (signal.SIGTERM, signal.SIGHUP):  # They clean up as Ctrl-C does.
        signal.signal(signal_number, lambda *_: signal.raise_signal(signal.SIGINT))
    with suppress(KeyboardInterrupt), start_environment(port) as environment:
        from app.demo.scenario import run_scenario  # Imported while the service starts.

        asyncio.run(
            run_scenario(
                environment,
                environment.wait_for_service_url(),
                typer.echo,
                visits_per_day=visits,
                keep_running=stay,
            )
        )
