"""Creates, authenticates, lists and revokes API keys.

Only a hash of each secret is stored. Secrets are long and random, so a fast hash is enough.
"""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from app.auth.schemas import Key, NewKey
from app.auth.scopes import Scope
from app.auth.tables import keys
from app.base.errors import NotFound, Unauthorized
from app.base.identifiers import DEFAULT_TENANT, generate_id
from app.db.locks import Lock, acquire_lock
from app.db.pagination import Page, PageRequest, fetch_page
from app.db.pool import Connection
from app.db.statements import execute_statement, fetch_rows

_CONFIGURED_KEY_ID = "key_environment"
"""The id of the key that `EVALR_API_KEY` sets."""


@dataclass(frozen=True, slots=True)
class Caller:
    """The identity of an authenticated request."""

    key_id: str
    tenant: str
    scopes: Sequence[Scope]


async def authenticate_key(conn: Connection, secret: str) -> Caller:
    """Return the caller that `secret` identifies, or raise `Unauthorized`."""
    row = await conn.fetchrow(
        "SELECT id, tenant, scopes FROM keys WHERE hash = $1 AND revoked_at IS NULL",
        _hash_secret(secret),
    )
    if row is None:
        raise Unauthorized("The key is unknown or revoked. `evalr-server keys create` makes one.")
    return Caller(key_id=row["id"], tenant=row["tenant"], scopes=row["scopes"])


async def create_key(
    conn: Connection, tenant: str, scopes: Sequence[Scope], name: str = ""
) -> NewKey:
    """Create a key, and `tenant` if it does not exist. The result has the secret's only copy."""
    secret = f"evalr_{secrets.token_hex(24)}"
    await _ensure_tenant(conn, tenant)
    [row] = await conn.fetch(
        "INSERT INTO keys (id, tenant, hash, name, scopes) VALUES ($1, $2, $3, $4, $5) RETURNING *",
        generate_id("key"),
        tenant,
        _hash_secret(secret),
        name,
        sorted(set(scopes)),
    )
    return NewKey(**row, key=secret)


async def ensure_first_key(conn: Connection, configured_secret: str | None) -> str | None:
    """Ensure that the default tenant has a key, and return its secret if one was generated.

    `configured_secret`, from `EVALR_API_KEY`, becomes an admin key that replaces the previously
    configured one. Without it, an admin key is generated if the tenant has never had a key.
    """
    await acquire_lock(conn, Lock.FIRST_API_KEY)
    if configured_secret is None:
        has_key = await conn.fetchval(
            "SELECT EXISTS (SELECT FROM keys WHERE tenant = $1)", DEFAULT_TENANT
        )
        if has_key:
            return None
        return (await create_key(conn, DEFAULT_TENANT, ["admin"], "first key")).key
    await _ensure_tenant(conn, DEFAULT_TENANT)
    digest = _hash_secret(configured_secret.strip())
    await conn.execute("DELETE FROM keys WHERE id = $1 AND hash <> $2", _CONFIGURED_KEY_ID, digest)
    await conn.execute(
        """INSERT INTO keys (id, tenant, hash, name, scopes)
           VALUES ($1, $2, $3, 'EVALR_API_KEY', '{admin}') ON CONFLICT DO NOTHING""",
        _CONFIGURED_KEY_ID,
        DEFAULT_TENANT,
        digest,
    )
    return None


async def get_key(conn: Connection, key_id: str) -> Key:
    """Return the key with `key_id`, which must exist."""
    [row] = await conn.fetch("SELECT * FROM keys WHERE id = $1", key_id)
    return Key(**row)


async def list_tenant_keys(conn: Connection, tenant: str, page: PageRequest) -> Page[Key]:
    """Return a page of a tenant's keys, including revoked ones, ordered by id."""
    query = sa.select(keys).where(keys.c.tenant == tenant)
    return await fetch_page(
        conn, query, page, order_by=[keys.c.id], build_item=lambda row: Key(**row)
    )


async def list_all_keys(conn: Connection, tenant: str | None) -> list[Key]:
    """Return all keys of `tenant`, or of every tenant if it is `None`, ordered by id."""
    query = sa.select(keys).order_by(keys.c.id)
    if tenant is not None:
        query = query.where(keys.c.tenant == tenant)
    return [Key(**row) for row in await fetch_rows(conn, query)]


async def revoke_key(conn: Connection, tenant: str | None, id_or_secret: str) -> None:
    """Revoke a key of `tenant`, or of any tenant if it is `None`, or raise `NotFound`.

    The secret is accepted as well as the id, since the id of a leaked key may be unknown.
    """
    statement = (
        sa.update(keys)
        .where((keys.c.id == id_or_secret) | (keys.c.hash == _hash_secret(id_or_secret)))
        .values(revoked_at=sa.func.coalesce(keys.c.revoked_at, sa.func.now()))
    )
    if tenant is not None:
        statement = statement.where(keys.c.tenant == tenant)
    if await execute_statement(conn, statement) == 0:
        raise NotFound("There is no such key. The list of keys shows their ids.")


async def list_tenants(conn: Connection) -> list[str]:
    """Return the names of all tenants, in order."""
    return [row["name"] for row in await conn.fetch("SELECT name FROM tenants ORDER BY name")]


async def _ensure_tenant(conn: Connection, tenant: str) -> None:
    """Insert `tenant` unless it exists."""
    await conn.execute("INSERT INTO tenants (name) VALUES ($1) ON CONFLICT DO NOTHING", tenant)


def _hash_secret(secret: str) -> bytes:
    """Return the SHA-256 digest of an API key's secret, which is all that is stored of it."""
    return hashlib.sha256(secret.encode()).digest()
