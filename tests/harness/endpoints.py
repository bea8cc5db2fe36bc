"""Evaluation endpoints: the routes of an application that the service calls."""

import json

import httpx
from fastapi import FastAPI

from evalr_connector import evaluation_router
from evalr_connector.signatures import build_signature_headers

SIGNING_SECRET = "whsec_c2VjcmV0IG9mIHRoZSB0ZXN0cw=="
ENDPOINT_ENV = {"APP_SECRET": SIGNING_SECRET}


def create_endpoint_app(**router_options):
    """Return an application that mounts an evaluation router at `/evaluation`."""
    app = FastAPI()
    app.include_router(
        evaluation_router(secret=SIGNING_SECRET, **router_options), prefix="/evaluation"
    )
    return app


class EndpointClient:
    """An in-process client that signs requests to an evaluation router as the service does."""

    def __init__(self, **router_options):
        transport = httpx.ASGITransport(create_endpoint_app(**router_options))
        self.http = httpx.AsyncClient(transport=transport, base_url="http://test/evaluation")

    async def get_listing(self):
        """Return the judges and candidates that the router lists."""
        return (await self.http.get("/", headers=build_signature_headers(SIGNING_SECRET))).json()

    async def post(self, path, body, **headers):
        """Send a signed POST request and return the response."""
        content = json.dumps(body).encode()
        headers |= build_signature_headers(SIGNING_SECRET, content) | {
            "content-type": "application/json"
        }
        return await self.http.post(path, content=content, headers=headers)


def build_endpoint_config(name, url):
    """Return an `[endpoints.NAME]` table for all tenants. Its server needs `ENDPOINT_ENV`."""
    return f'[endpoints.{name}]\nurl = "{url}"\nsecret_env = "APP_SECRET"\ntenants = ["*"]\n'
