"""Every operation checks the API key, its scope and its tenant."""

import httpx

from tests.contract.example_tenant import PRIVATE_TEXT, populate_tenant_with_training
from tests.contract.operations import REFERENCE_FIELDS, list_operations
from tests.harness.api import assert_problem

PUBLIC_OPERATIONS = {"GET /healthz", "GET /readyz"}
CREATING_OPERATION_IDS = {"report_turn", "send_events", "import_dataset", "preview_rule"}


async def test_every_operation_rejects_invalid_keys_insufficient_scopes_and_other_tenants(
    server, document, api
):
    resource_ids = await populate_tenant_with_training(api)
    operations = [
        operation
        for operation in list_operations(document)
        if str(operation) not in PUBLIC_OPERATIONS
    ]
    initial_responses = await read_resources(api, operations, resource_ids)
    await assert_key_is_required(server, operations, resource_ids)
    await assert_scope_is_required(server, api.tenant, operations, resource_ids)
    await assert_tenant_is_isolated(server, api.tenant, operations, resource_ids)
    assert await read_resources(api, operations, resource_ids) == initial_responses


def test_only_the_health_checks_are_public(document):
    public_operations = {
        str(operation) for operation in list_operations(document) if not operation.scopes
    }
    assert public_operations == PUBLIC_OPERATIONS


def test_read_scope_grants_only_get_operations(document):
    methods = {
        operation.method for operation in list_operations(document) if "read" in operation.scopes
    }
    assert methods == {"GET"}


async def assert_key_is_required(server, operations, resource_ids):
    """Assert that each operation returns 401 without a key and with an unknown key."""
    async with httpx.AsyncClient(base_url=server.url, timeout=120) as client:
        for operation in operations:
            request = operation.build_request(resource_ids)
            for headers in ({}, {"Authorization": "Bearer evalr_unknown"}):
                response = await client.request(**request, headers=headers)
                assert_problem(response, 401, "unauthorized")


async def assert_scope_is_required(server, tenant, operations, resource_ids):
    """Assert that each operation returns 403 for each scope that it does not list."""
    for scope in {scope for operation in operations for scope in operation.scopes} - {"admin"}:
        async with server.create_client(tenant, scope) as client:
            for operation in operations:
                if scope not in operation.scopes:
                    response = await client.request(**operation.build_request(resource_ids))
                    assert_problem(response, 403, "forbidden")


async def assert_tenant_is_isolated(server, tenant, operations, resource_ids):
    """Assert that another tenant's admin key neither finds nor sees the resources of `tenant`."""
    private_ids = [value for key, value in resource_ids.items() if key.endswith("_id")]
    private_strings = [PRIVATE_TEXT, tenant, *private_ids]
    async with server.create_client("other") as client:
        # Creating operations run last, so that until then each name exists only in `tenant`.
        for operation in sorted(operations, key=is_creating_operation):
            request = operation.build_request(resource_ids)
            response = await client.request(**request)
            message = f"{operation}: {response.status_code} {response.text}"
            assert response.status_code < 500, message
            if not is_creating_operation(operation):
                if "{" in operation.path:
                    assert response.status_code == 404, message
                if REFERENCE_FIELDS & set(request["json"] or ()):
                    assert response.status_code in (404, 422), message
            leaked_strings = [
                text
                for text in private_strings
                if text in response.text and text not in str(request)
            ]
            assert not leaked_strings, message


def is_creating_operation(operation):
    """Return whether the path names a resource to create, which any tenant may give that name."""
    operation_id = operation.spec["operationId"]
    return operation_id.startswith("put_") or operation_id in CREATING_OPERATION_IDS


async def read_resources(api, operations, resource_ids):
    """Return the body of each GET with a path parameter, and assert that its resource exists."""
    bodies = {}
    for operation in operations:
        if operation.method == "GET" and "{" in operation.path:
            response = await api.request(**operation.build_request(resource_ids))
            assert response.is_success, (str(operation), response.text)
            bodies[str(operation)] = response.text
    return bodies
