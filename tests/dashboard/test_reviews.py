"""The review form, its keyboard shortcuts and the corrected rate, in a browser."""

from playwright.async_api import expect

from tests.dashboard.navigation import MARKUP, find_link, sign_in
from tests.harness.chats import ChatSimulator
from tests.harness.concurrency import wait_until
from tests.harness.reviews import create_judged_threads, create_review, label_items
from tests.harness.rules import DISTANT_PAST, put_rule, wait_for_rule


async def press_keys_on_item(page, position, *keys):
    """Wait until the item at `position` is displayed, then press each of `keys`."""
    await expect(page.get_by_role("heading", name=f"Item {position}")).to_be_visible()
    for key in keys:
        await page.keyboard.press(key)


async def test_keyboard_shortcuts_label_skip_and_revisit_items(page, api, server):
    await create_judged_threads(api, 3)
    review_path = await create_review(api, 3)
    await sign_in(page, server.create_client(api.tenant, "review"))
    await expect(page.locator("#sections a")).to_have_text(["Reviews"])
    await find_link(page, "task_completion of 3 threads").click()
    await press_keys_on_item(page, 1, "y", "Enter", "4", "Enter")
    await press_keys_on_item(page, 2, "b")
    await press_keys_on_item(page, 1, "n", "Tab", "Tab", *"so", "Enter")
    await press_keys_on_item(page, 2, "s")
    await press_keys_on_item(page, 3, "y", "5", "Enter")
    await page.get_by_role("button", name="Look at the 1 skipped item").click()
    await press_keys_on_item(page, 2, "n", "1", "Enter")
    await expect(page.get_by_text("All are labelled")).to_be_visible()
    values = [
        tuple(item["value"].values()) for item in await api.list_items(f"{review_path}/items")
    ]
    assert values == [(False, 4, "so"), (False, 1, None), (True, 5, None)]


async def test_form_is_generated_from_the_schema_and_navigating_away_releases_the_item(page, api):
    properties = {
        "tone": {"$ref": "#/$defs/Tone"},
        "safe": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
        "minutes": {"type": "number", "minimum": 0},
    }
    definitions = {"Tone": {"enum": ["warm", "cold"], "type": "string"}}
    schema = {
        "$defs": definitions,
        "type": "object",
        "properties": properties,
        "required": [*properties],
    }
    await api.request_json("PUT", "/feedback-types/manner", {"targets": ["turn"], "schema": schema})
    fields = {"tone": "'warm'", "safe": "true", "minutes": "1.0"}
    judge = {"kind": "expression", "feedback_type": "manner", "input": "turn", "fields": fields}
    await api.request_json("PUT", "/judges/manner", judge)
    chats = await ChatSimulator.open(api)
    await chats.add_turns(2, MARKUP)
    await chats.send_envelopes()
    await put_rule(api, judges=["manner"], since=DISTANT_PAST)
    await wait_for_rule(api)
    review_path = await create_review(api, 2, "manner")
    await sign_in(page, api)
    await page.goto(f"/#{review_path}")
    await expect(page.locator(".message.person")).to_contain_text(MARKUP)
    await press_keys_on_item(page, 1, "2", "-", *"2.5", "Enter")
    await press_keys_on_item(page, 2)
    await find_link(page, "Rules").click()
    await wait_until(
        lambda: api.get_json(review_path), lambda review: review["counts"]["waiting"] == 1
    )
    first_item, _ = await api.list_items(f"{review_path}/items")
    assert first_item["value"] == {"tone": "cold", "safe": None, "minutes": 2.5}


async def test_completion_card_shows_the_raw_and_the_corrected_judge_rate(page, api):
    await create_judged_threads(api, 20)
    await label_items(api, await create_review(api, 20, simulated=True))
    await sign_in(page, api)
    card = page.get_by_role("region", name="Completion")
    await expect(card.get_by_role("link", name="As done judges")).to_contain_text("80.0%")
    for text in ("60.0%", "simulated", "For all 20 threads"):
        await expect(card.locator(".corrected")).to_contain_text(text)
