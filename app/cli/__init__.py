"""The `evalr-server` command. Each subcommand imports what it needs, so that all start quickly."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from app.base.errors import ConfigurationError, Problem
from app.cli import backup, demo, experiment, keys, maintenance, server

cli = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
cli.add_typer(server.commands)
cli.add_typer(backup.commands)
cli.add_typer(demo.commands)
cli.add_typer(experiment.commands)
cli.add_typer(keys.commands, name="keys")
cli.add_typer(maintenance.tenant_commands, name="tenants")
cli.add_typer(maintenance.commands)


def _print_version(is_requested: bool) -> None:
    """Print the version and exit, if `--version` was given."""
    if is_requested:
        print(f"evalr-server {version('evalr-server')}")
        raise typer.Exit


@cli.callback(help="Evaluation as an API for artifactr applications.")
def declare_global_options(
    _version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Declare the options that come before a subcommand."""


def main() -> None:
    """Run the command line, and report an expected error as one line, with exit status 1."""
    try:
        cli(prog_name="evalr-server")
    except (ConfigurationError, Problem) as error:
        sys.exit(f"evalr-server: {error}")
