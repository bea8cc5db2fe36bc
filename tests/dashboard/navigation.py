"""Browser actions and test data that the dashboard's tests share."""

from playwright.async_api import expect

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'


def find_link(page, name):
    """Return the locator of the first link named `name`."""
    return page.get_by_role("link", name=name).first


async def sign_in(page, api):
    """Open the dashboard with the key of `api`, and wait until it is signed in."""
    await page.goto(f"/#key={api.key}")
    await expect(page.get_by_role("button", name="Sign out")).to_be_visible()
