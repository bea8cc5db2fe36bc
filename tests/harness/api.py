"""An API client for tests, and an assertion for error responses."""

import ssl
from typing import Any
from urllib.parse import quote

import httpx

# Tests use plain HTTP, and httpx's default context is slow to load its certificates.
EMPTY_SSL_CONTEXT = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class ApiClient(httpx.AsyncClient):
    """An HTTP client that authenticates as one tenant."""

    def __init__(self, url, key, tenant):
        headers = {"Authorization": f"Bearer {key}"}
        super().__init__(base_url=url, headers=headers, timeout=330, verify=EMPTY_SSL_CONTEXT)
        self.url, self.key, self.tenant = url, key, tenant

    async def request_json(self, method, path, json=None, **params) -> Any:
        """Send a request, assert that it succeeds, and return its JSON body."""
        response = await self.request(method, path, json=json, params=params or None)
        assert response.is_success, f"{method} {path}: {response.status_code} {response.text}"
        return response.json() if response.content else None

    async def get_json(self, path, **params):
        """Send a GET request, assert that it succeeds, and return its JSON body."""
        return await self.request_json("GET", path, **params)

    async def list_items(self, path, **params):
        """Return the items of all pages of a paginated list."""
        page = await self.get_json(path, **params)
        items = page["items"]
        while page["items"] and page["next_cursor"]:
            page = await self.get_json(path, **params | {"cursor": page["next_cursor"]})
            items += page["items"]
        return items

    async def send_envelopes(self, envelopes, **params):
        """Append `envelopes` to the log of the workspace that the first one names."""
        workspace = quote(envelopes[0]["workspace_id"], safe="")
        return await self.request_json(
            "POST", f"/workspaces/{workspace}/events", envelopes, **params
        )

    async def register_feedback_types(self, *feedback_types):
        """Register the schema and targets of each feedback class."""
        for feedback_class in feedback_types:
            body = {
                "targets": sorted(feedback_class.targets),
                "schema": feedback_class.model_json_schema(),
            }
            await self.request_json("PUT", f"/feedback-types/{feedback_class.feedback_type}", body)

    async def wait_for_job(self, job):
        """Wait until `job` ends with any status, and return it."""
        job = await self.get_json(f"/jobs/{job['id']}", wait=300)
        assert job["ended_at"], job
        return job

    async def run_job(self, path, json=None, **params):
        """Submit a job, wait for it, assert that it succeeded, and return it."""
        job = await self.wait_for_job(await self.request_json("POST", path, json, **params))
        assert job["status"] == "succeeded", job
        return job


def assert_problem(response, status, code=None):
    """Assert that `response` is a problem document with `status` and `code`; return `detail`."""
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    body = response.json()
    assert body["status"] == status
    assert body["title"]
    assert body["code"] == (code or body["code"]), body
    return body["detail"]
