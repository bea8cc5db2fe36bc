"""Registration of artifact types."""

from tests.harness.api import assert_problem
from tests.harness.simulation import Note


async def test_artifact_types_are_listed_replaced_and_deleted_by_their_tenant(api, other_api):
    body = {"schema": Note.model_json_schema(), "write_policy": "direct"}
    for kind in ("note", "agenda"):
        await api.request_json("PUT", f"/artifact-types/{kind}", body)
    await api.request_json("PUT", "/artifact-types/note", body | {"write_policy": "propose"})

    assert await api.list_items("/artifact-types", limit=1) == [
        body | {"kind": "agenda"},
        body | {"kind": "note", "write_policy": "propose"},
    ]
    assert_problem(await other_api.delete("/artifact-types/note"), 404)
    await api.request_json("DELETE", "/artifact-types/note")
    assert_problem(await api.get("/artifact-types/note"), 404)
