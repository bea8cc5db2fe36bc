"""The routes that serve the dashboard's static files."""

import httpx

from tests.harness.api import assert_problem


async def test_static_files_need_no_key_have_a_strict_csp_and_are_not_in_openapi(server):
    async with httpx.AsyncClient(base_url=server.url, timeout=90) as client:
        for path, content_type in [("/", "text/html"), ("/dashboard/main.js", "text/javascript")]:
            response = await client.get(path)
            assert response.headers["content-type"].startswith(content_type)
            policy = response.headers["content-security-policy"]
            assert "default-src 'none'" in policy
            assert "unsafe" not in policy
            headers = {"If-None-Match": response.headers["etag"]}
            assert (await client.get(path, headers=headers)).status_code == 304
        for path in ("missing.js", "views", "%2e%2e/routes.py", "%00"):
            assert_problem(await client.get(f"/dashboard/{path}"), 404, "not_found")
        api_paths = (await client.get("/openapi.json")).json()["paths"]
    assert [path for path in api_paths if path == "/" or "dashboard" in path] == []
