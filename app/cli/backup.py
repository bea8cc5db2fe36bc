"""`evalr-server backup` and `restore`, with the embedded Postgres's own programs."""

import subprocess
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from app.base.errors import ConfigurationError
from app.db.embedded import run_embedded_postgres
from app.db.migrations import migrate_database
from app.db.postgres_user import get_postgres_bin_directory
from app.settings import read_settings

commands = typer.Typer()


@commands.command("backup")
def write_backup(file: Annotated[Path, typer.Argument(dir_okay=False)]) -> None:
    """Write a consistent snapshot of the embedded database to a file, even while it serves."""
    data_dir = _get_data_directory("pg_dump")
    if not (data_dir / "postgres").exists():
        raise ConfigurationError(f"EVALR_DATA_DIR: there is no database in {data_dir}")
    try:
        # A backup that fails must not replace the last good one.
        with (
            tempfile.TemporaryDirectory(dir=file.parent) as temporary_directory,
            run_embedded_postgres(data_dir, exclusive=True) as url,
        ):
            temporary_file = Path(temporary_directory, "backup")
            temporary_file.touch(mode=0o600)
            _run_postgres_program(
                "pg_dump", "--format=custom", "--compress=1", f"--file={temporary_file}", url
            )
            temporary_file.replace(file)
    except OSError as error:
        raise ConfigurationError(f"cannot write {file}: {error.strerror}") from None
    print(f"Wrote {file}.")


@commands.command("restore")
def restore_backup(file: Annotated[Path, typer.Argument(exists=True, dir_okay=False)]) -> None:
    """Create an embedded database from a backup, in a data directory that has none."""
    data_dir = _get_data_directory("pg_restore")
    if (data_dir / "postgres").exists():
        raise ConfigurationError(
            f"EVALR_DATA_DIR: {data_dir} has a database; move it away, or use another"
        )

    def load_dump(url: str) -> None:
        _run_postgres_program(
            "pg_restore", "--no-owner", "--no-acl", "--exit-on-error", "-d", url, file.absolute()
        )

    with run_embedded_postgres(data_dir, exclusive=True, initialize=load_dump) as url:
        migrate_database(url)
    print(f"Restored {file} to {data_dir}.")


def _get_data_directory(postgres_program: str) -> Path:
    """Return the embedded database's data directory.

    Raises:
        ConfigurationError: Postgres is external. The message suggests its own `postgres_program`.
    """
    settings = read_settings()
    if settings.database_url:
        raise ConfigurationError(
            f"EVALR_DATABASE_URL is set; use that Postgres's own {postgres_program}"
        )
    return settings.data_dir


def _run_postgres_program(program: str, *args: str | Path) -> None:
    """Run a program of the embedded Postgres, and raise `ConfigurationError` if it fails."""
    result = subprocess.run(
        [get_postgres_bin_directory() / program, *args], capture_output=True, text=True
    )
    if result.returncode:
        raise ConfigurationError(result.stderr.partition("\n")[0] or f"{program} was killed")
