"""The demo's client of the service. It uses only the public HTTP API."""

from typing import Any

import httpx

from app.base.errors import Problem
from app.http.dependencies import MAX_WAIT_SECONDS

type JsonObject = dict[str, Any]


class DemoClient(httpx.AsyncClient):
    """An HTTP client that sends an API key, with a timeout that allows the longest `wait`."""

    def __init__(self, url: str, api_key: str) -> None:
        headers = {"Authorization": f"Bearer {api_key}"}
        super().__init__(base_url=url, headers=headers, timeout=MAX_WAIT_SECONDS + 30)

    async def request_json(
        self, method: str, path: str, body: JsonObject | None = None, **query: str | float
    ) -> JsonObject:
        """Send a request and return its JSON response. Raises `Problem` on an error status."""
        response = await self.request(method, path, json=body, params=query)
        if response.is_error:
            raise Problem(f"{method} {path}: {response.json()['detail']}")
        return response.json()

    async def get_json(self, path: str, **query: str | float) -> JsonObject:
        """Send a GET request and return its JSON response. Raises `Problem` on an error status."""
        return await self.request_json("GET", path, None, **query)

    async def run_job(self, path: str, body: JsonObject) -> JsonObject:
        """Start a job with a POST request, wait until it ends, and return it.

        Raises `Problem` if the job fails or is cancelled.
        """
        job = await self.request_json("POST", path, body)
        while not job["ended_at"]:
            job = await self.get_json(f"/jobs/{job['id']}", wait=MAX_WAIT_SECONDS)
        if job["status"] != "succeeded":
            raise Problem(f"POST {path}: {job['error']['detail'] if job['error'] else 'cancelled'}")
        return job
