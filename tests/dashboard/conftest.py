"""A browser for the dashboard's tests."""

import pytest
from playwright.async_api import async_playwright, expect

from tests.harness.prerequisites import require_program

BROWSER_TIMEOUT_MS = 180_000
"""On a slow machine, the page's refresh interval can reach two minutes."""


@pytest.fixture
async def page(server):
    """A Chromium page. A script error, CSP violation or request to another host fails the test."""
    chromium = require_program("chromium")
    expect.set_options(timeout=BROWSER_TIMEOUT_MS)
    errors = []

    def record_console_error(message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            errors.append(message.text)

    def record_external_request(request):
        if not request.url.removeprefix("blob:").startswith(f"{server.url}/"):
            errors.append(request.url)

    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium)
        page = await browser.new_page(base_url=server.url, timezone_id="Europe/Berlin")
        page.set_default_timeout(BROWSER_TIMEOUT_MS)
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", record_console_error)
        page.on("request", record_external_request)
        yield page
        await browser.close()
    assert errors == []
