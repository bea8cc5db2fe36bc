"""API keys: scopes, revocation, storage and tenant isolation."""

from tests.harness.api import ApiClient, assert_problem


async def test_a_key_works_within_its_scopes_until_it_is_revoked(api, server):
    new_key = await api.request_json("POST", "/keys", {"scopes": ["read"], "name": "Grafana"})
    async with ApiClient(server.url, new_key["key"], api.tenant) as reader:
        assert (await reader.get_json("/keys/current"))["tenant"] == api.tenant
        assert "scope admin" in assert_problem(await reader.get("/keys"), 403, "forbidden")
        await api.request_json("DELETE", f"/keys/{new_key['id']}")
        response = await reader.get("/measures")
    assert "revoked" in assert_problem(response, 401, "unauthorized")
    assert response.headers["www-authenticate"] == "Bearer"


async def test_a_key_is_stored_only_as_its_hash(api, server):
    rows = await server.fetch_rows("SELECT keys::text FROM keys WHERE tenant = $1", api.tenant)
    secret = api.key.removeprefix("evalr_")
    assert len(rows) == 1
    assert secret not in rows[0][0]
    assert secret.encode().hex() not in rows[0][0]


async def test_a_tenant_lists_and_revokes_only_its_own_keys(api, other_api):
    [key] = await api.list_items("/keys")
    assert_problem(await other_api.delete(f"/keys/{key['id']}"), 404)
    assert await api.list_items("/keys") == [key]


async def test_keys_are_paginated_in_order_of_creation(api):
    [first_key] = await api.list_items("/keys")
    new_keys = [await api.request_json("POST", "/keys", {"scopes": ["read"]}) for _ in range(2)]

    keys = await api.list_items("/keys", limit=1)

    assert [key["id"] for key in keys] == [key["id"] for key in [first_key, *new_keys]]


async def test_revoking_a_key_again_keeps_its_revocation_time(api):
    new_key = await api.request_json("POST", "/keys", {"scopes": ["read"]})
    await api.request_json("DELETE", f"/keys/{new_key['id']}")
    keys = await api.list_items("/keys")

    await api.request_json("DELETE", f"/keys/{new_key['id']}")

    assert keys[1]["revoked_at"] is not None
    assert await api.list_items("/keys") == keys
