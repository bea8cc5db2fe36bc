"""The `/keys` routes."""

from app.auth import queries
from app.auth.authorization import Admin, AnyCaller, create_authenticated_router
from app.auth.schemas import Key, KeyPage, KeyRequest, NewKey
from app.http.dependencies import RequestedPage, Transaction

router = create_authenticated_router("keys")


@router.post("/keys", status_code=201)
async def create_key(body: KeyRequest, caller: Admin, conn: Transaction) -> NewKey:
    """Create a key for the caller's tenant."""
    return await queries.create_key(conn, caller.tenant, body.scopes, body.name)


@router.get("/keys")
async def list_keys(caller: Admin, conn: Transaction, page: RequestedPage) -> KeyPage:
    """List the tenant's keys, including revoked ones."""
    return KeyPage.from_page(await queries.list_tenant_keys(conn, caller.tenant, page))


@router.get("/keys/current")
async def get_current_key(caller: AnyCaller, conn: Transaction) -> Key:
    """Return the key that authenticated this request, with its tenant and scopes."""
    return await queries.get_key(conn, caller.key_id)


@router.delete("/keys/{key_id}", status_code=204)
async def revoke_key(key_id: str, caller: Admin, conn: Transaction) -> None:
    """Revoke a key, with immediate effect."""
    await queries.revoke_key(conn, caller.tenant, key_id)
