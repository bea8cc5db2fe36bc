"""Serves the dashboard's static files and the API reference.

These routes need no API key. The files contain no data: the dashboard fetches it from the API.
"""

from pathlib import Path

from fastapi import APIRouter, Request, Response
from starlette.staticfiles import StaticFiles

DASHBOARD_CSP_DIRECTIVES = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # These two directives make the browser reject any string assigned to an HTML sink.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
REFERENCE_CSP_DIRECTIVES = (
    "default-src 'self'",
    "style-src 'self' 'unsafe-inline'",
    "img-src 'self' data:",
    "frame-ancestors 'none'",
)
RESPONSE_HEADERS = {
    "Content-Security-Policy": "; ".join(DASHBOARD_CSP_DIRECTIVES),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    # Browsers revalidate each file, so that an upgrade never mixes old and new modules.
    "Cache-Control": "no-cache",
}

router = APIRouter(include_in_schema=False)
_static_files = StaticFiles(directory=Path(__file__).parent / "static")


@router.api_route("/", methods=["GET", "HEAD"])
async def get_dashboard(request: Request) -> Response:
    """Return the dashboard's HTML page."""
    return await get_dashboard_file("index.html", request)


@router.api_route("/docs", methods=["GET", "HEAD"])
async def get_reference(request: Request) -> Response:
    """Return the API reference page, which uses the vendored Swagger UI.

    FastAPI's built-in page loads its script from a third-party host, and that script could read
    the API key that the dashboard stores in `localStorage`.
    """
    response = await get_dashboard_file("reference.html", request)
    response.headers["Content-Security-Policy"] = "; ".join(REFERENCE_CSP_DIRECTIVES)
    return response


@router.api_route("/dashboard/{path:path}", methods=["GET", "HEAD"])
async def get_dashboard_file(path: str, request: Request) -> Response:
    """Return the static file at `path`, with the dashboard's security headers."""
    response = await _static_files.get_response(path, request.scope)
    response.headers.update(RESPONSE_HEADERS)
    return response
