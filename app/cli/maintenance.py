"""`evalr-server tenants` and `rebuild`, which work whether or not the service is running."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated

import typer

from app.base.errors import NotFound
from app.cli.database import provide_migrated_database, run_in_configured_database
from app.config import Config
from app.db.pool import Database, retry_on_outage
from app.service import open_service
from app.settings import read_settings

commands = typer.Typer()
tenant_commands = typer.Typer(help="List and erase tenants.", no_args_is_help=True)


@tenant_commands.command("list")
def print_tenants() -> None:
    """Print each tenant's name, its numbers of workspaces and of keys, and its state."""
    from app.privacy.tenants import list_tenant_summaries

    for tenant in run_in_configured_database(list_tenant_summaries):
        state = "erasing" if tenant.is_being_erased else "active"
        print(tenant.name, tenant.workspace_count, tenant.key_count, state, sep="\t")


@tenant_commands.command("delete")
def erase_tenant(
    tenant: str, yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False
) -> None:
    """Erase all of a tenant's data: its keys, logs, datasets, judges, rules and experiments."""
    from app.privacy.schemas import EXTERNAL_COPIES_NOTICE
    from app.privacy.tenants import begin_tenant_erasure, finish_tenant_erasure

    async def run_erasure(db: Database) -> None:
        async with db.transaction() as conn:
            await begin_tenant_erasure(conn, tenant)
        await retry_on_outage(lambda: finish_tenant_erasure(db, tenant))

    if not yes:
        typer.confirm(f"Erase all data of `{tenant}`? It cannot be undone.", abort=True)
    _run_with_pool(run_erasure)
    print(f"Erased `{tenant}`. {EXTERNAL_COPIES_NOTICE}")


@commands.command("rebuild")
def rebuild_workspaces(
    tenant: Annotated[str | None, typer.Option(help="By default every tenant.")] = None,
    workspace: Annotated[
        list[str] | None, typer.Option(help="Only this one of the tenant's. Repeat for several.")
    ] = None,
) -> None:
    """Derive turns, revisions, measures and scores again from the logs. No judge is called."""
    from app.auth.queries import list_tenants
    from app.log.workspaces import get_workspaces
    from app.privacy.rebuild import rebuild_workspace

    async def run_rebuild(db: Database) -> None:
        async with db.connection() as conn:
            tenants = [name for name in await list_tenants(conn) if tenant in (None, name)]
            if tenant is not None and not tenants:
                raise NotFound(f"There is no tenant `{tenant}`. See `evalr-server tenants list`.")
            targets = [
                target for name in tenants for target in await get_workspaces(conn, name, workspace)
            ]
        for target in targets:
            await retry_on_outage(partial(rebuild_workspace, db, target.key))
            print(target.tenant, target.id, target.head_seq, sep="\t", flush=True)

    if workspace and tenant is None:
        raise typer.BadParameter("name its tenant too, with --tenant", param_hint="--workspace")
    _run_with_pool(run_rebuild)


def _run_with_pool(operation: Callable[[Database], Awaitable[None]]) -> None:
    """Run `operation` with a service's pool, which detects an unresponsive Postgres."""
    settings = read_settings()

    async def connect_and_run(url: str) -> None:
        # These commands make no outbound calls, so they need none of the configured secrets.
        async with open_service(settings, url, config=Config()) as service:
            await operation(service.db)

    with provide_migrated_database(settings, exclusive=True) as url:
        asyncio.run(connect_and_run(url))
