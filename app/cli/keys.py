"""`evalr-server keys`"""

from enum import StrEnum
from typing import Annotated, cast, get_args

import typer
from pydantic import TypeAdapter, ValidationError

from app.auth.scopes import Scope
from app.base.identifiers import DEFAULT_TENANT, Name
from app.cli.database import run_in_configured_database

commands = typer.Typer(help="Create, list and revoke API keys.", no_args_is_help=True)

ScopeChoice = StrEnum("ScopeChoice", get_args(Scope))


def _validate_tenant_name(name: str) -> str:
    """Return `name`, or raise `typer.BadParameter` if it is not a valid `Name`."""
    try:
        return TypeAdapter(Name).validate_python(name)
    except ValidationError:
        raise typer.BadParameter("use up to 100 letters, digits, dots, dashes or _") from None


@commands.command("create")
def create_key(
    scope: Annotated[list[ScopeChoice], typer.Option(help="What it may do. Repeat for several.")],
    tenant: Annotated[
        str, typer.Option(help="Created if it is new.", callback=_validate_tenant_name)
    ] = DEFAULT_TENANT,
    name: Annotated[str, typer.Option(help="What the key is for.")] = "",
) -> None:
    """Create a key and print it. It cannot be shown again."""
    from app.auth import queries

    scopes = cast(list[Scope], [choice.value for choice in scope])
    print(
        run_in_configured_database(lambda conn: queries.create_key(conn, tenant, scopes, name)).key
    )


@commands.command("list")
def print_keys(
    tenant: Annotated[str | None, typer.Option(help="Only this tenant's.")] = None,
) -> None:
    """Print each key's id, tenant, scopes, state and name."""
    from app.auth import queries

    for key in run_in_configured_database(lambda conn: queries.list_all_keys(conn, tenant)):
        state = "revoked" if key.revoked_at else "active"
        print(key.id, key.tenant, ",".join(key.scopes), state, key.name, sep="\t")


@commands.command("revoke")
def revoke_key(
    key: Annotated[str, typer.Argument(help="The key's id, or the key itself.")],
) -> None:
    """Revoke a key, with immediate effect."""
    from app.auth import queries

    run_in_configured_database(lambda conn: queries.revoke_key(conn, None, key))
