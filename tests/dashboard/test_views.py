"""The dashboard's sign-in, views and refreshing, in a browser."""

import re

from artifactr import core
from playwright.async_api import expect

from tests.dashboard.navigation import MARKUP, find_link, sign_in
from tests.harness.concurrency import wait_until
from tests.harness.simulation import (
    Clock,
    Note,
    Rating,
    open_workspace,
    read_wire_log,
    simulate_workspace,
)


async def follow_link(page, link_name, expected_title):
    """Click the link named `link_name`, and wait for a heading that contains `expected_title`."""
    await find_link(page, link_name).click()
    await expect(page.locator("h1")).to_contain_text(expected_title)


async def test_sign_in_link_stores_the_key_and_keeps_it_out_of_urls_and_logs(page, api, server):
    request_urls = []
    page.on("request", lambda request: request_urls.append(request.url))
    await sign_in(page, api)
    await expect(page.locator("h1")).to_have_text("No logs have arrived yet")
    for section in ("Rules", "Judges", "Datasets", "Experiments"):
        await find_link(page, section).click()
        await expect(page.get_by_text(f"No {section.lower()} yet")).to_be_visible()
    await page.reload()
    await expect(page.locator("h1")).to_have_text("Experiments")
    history_urls = await page.evaluate("navigation.entries().map((entry) => entry.url)")
    assert api.key not in " ".join([*history_urls, *request_urls, server.log])
    await page.get_by_role("button", name="Sign out").click()
    await expect(page.locator("h1")).to_have_text("Sign in")
    assert await page.evaluate("localStorage.length") == 0


async def test_deep_link_requires_sign_in_and_reports_why_a_key_is_rejected(page, api, server):
    await page.goto("/#/rules")
    for key, expected_error in [
        ("wröng 🔑", "key"),
        (server.create_key(api.tenant, "ingest"), "may only ingest"),
    ]:
        await page.get_by_label("API key").fill(key)
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("alert")).to_contain_text(expected_error)
    await page.get_by_label("API key").fill(server.create_key(api.tenant, "read"))
    await page.keyboard.press("Enter")
    await expect(page.locator("h1")).to_have_text("Rules")


async def test_overview_rates_match_the_api_and_link_to_their_lists(page, api):
    await sign_in(page, api)
    await api.send_envelopes(
        await read_wire_log(await simulate_workspace(500, seed=1, time_scale=20))
    )
    await expect(page.locator("rate-chart")).to_have_count(
        3
    )  # The view refreshed without a reload.
    measures = await api.get_json("/measures", window="2h", wait=90)
    await page.get_by_text("More", exact=True).click()
    await page.get_by_label("Time to come back").fill("soon")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("alert")).to_contain_text("window")
    await page.get_by_label("Time to come back").fill("2h")
    await page.keyboard.press("Enter")
    await expect(page).to_have_url(re.compile("window=2h"))
    await page.reload()
    for name, measure, count_field in [
        ("Drop-off", measures["drop_off"], "dropped"),
        ("Rewrites", measures["rewrites"], "rewritten"),
        ("Completion", measures["completion"]["people"], "completed"),
    ]:
        headline = page.get_by_role("region", name=name).locator(".headline")
        expected_text = "{rate:.1%}{low:.1%} to {high:.1%}".format(**measure, **measure["interval"])
        await expect(headline).to_contain_text(expected_text)
        await headline.get_by_role("link").click()
        await expect(page.locator("rate-chart")).to_have_count(0)
        await expect(page.locator("tbody tr")).to_have_count(measure[count_field])
        await page.go_back()
    await page.get_by_text("as a table").click()
    async with page.expect_download() as download:
        await page.get_by_role("button", name="Download CSV").click()
    assert "drop_off" in (await (await download.value).path()).read_text()
    await page.set_viewport_size({"width": 360, "height": 700})
    await wait_until(lambda: page.evaluate("document.documentElement.scrollWidth <= innerWidth"))


async def test_rewrite_links_to_a_diff_and_user_text_is_not_parsed_as_html(page, api):
    clock = Clock()
    user_workspace = await open_workspace("a/b #1?", clock)
    thread_id = (await user_workspace.create_thread(MARKUP)).id
    agent_workspace = user_workspace.as_actor(
        core.AgentActor(thread_id=thread_id, run_id="r", name=MARKUP)
    )
    await user_workspace.post_message(thread_id, MARKUP)
    await agent_workspace.create(Note(text="Visit museums"), artifact_id="n/1", thread_id=thread_id)
    clock.now = clock.now.replace(minute=5)
    await user_workspace.commit((await user_workspace.artifact("n/1")).edit_text("museums", MARKUP))
    rating = {"feedback_type": "rating", "value": {"stars": 2, "comment": MARKUP}}
    await user_workspace.commit(
        core.GiveFeedback(**rating, target=core.ThreadTarget(thread_id=thread_id))
    )
    await api.send_envelopes(await read_wire_log(user_workspace))
    await api.get_json("/measures", wait=90)

    await sign_in(page, api)
    await follow_link(page, "Rewritten", "revisions")
    await follow_link(page, "sim_note, version 1", "version 2")
    assert await page.locator("del").all_text_contents() == ["museums"]
    assert "".join(await page.locator("ins").all_text_contents()) == MARKUP
    await follow_link(page, "Its thread", MARKUP)
    await expect(page.locator(".message")).to_contain_text(MARKUP)
    await expect(page.locator(".feedback")).to_contain_text(MARKUP)
    await expect(page.locator("main img, main b")).to_have_count(0)


async def test_rule_judge_dataset_and_experiment_views_show_the_api_results(page, api):
    await api.register_feedback_types(Rating)
    await api.send_envelopes(await read_wire_log(await simulate_workspace(400, seed=2)))
    types = {"feedback_type": "rating", "input": "turn"}
    await api.request_json(
        "PUT", "/judges/constant", types | {"kind": "expression", "fields": {"stars": "4"}}
    )
    await api.request_json(
        "PUT", "/rules/all", {"judges": ["constant"], "since": "2026-01-01T00:00:00Z"}
    )
    await api.run_job("/datasets", types | {"name": "rated", "targets": ["turn"]})
    await api.run_job("/datasets", {"name": "turns", "input": "turn"})
    measurement_job = await api.run_job("/judges/constant/measurements", {"dataset": "rated"})
    experiment = {"dataset": "turns", "candidate": {"kind": "recorded"}, "judges": ["constant"]}
    experiment_jobs = [
        await api.run_job("/experiments", experiment | {"name": name}) for name in ("old", "new")
    ]
    rule = await wait_until(
        lambda: api.get_json("/rules/all"),
        lambda rule: rule["settled"] and not rule["counts"]["queued"],
    )
    main = page.get_by_role("main")

    await sign_in(page, api)
    await follow_link(page, "Rules", "Rules")
    await expect(main).to_contain_text(f"{rule['counts']['judged']} judged")
    await follow_link(page, "all", "all")
    await find_link(page, "thread_").click()
    await expect(page.locator(".verdict", has_text="constant").first).to_contain_text("stars4")
    await follow_link(page, "Judges", "Judges")
    await expect(main).to_contain_text(f"{measurement_job['result']['agreement']['score']:.1%}")
    await follow_link(page, "rated", "constant on rated")
    await page.locator("tbody a").first.click()
    await expect(page.locator("h1")).to_contain_text("Example")
    await follow_link(page, "rated", "rated")
    await follow_link(page, "Experiments", "Experiments")
    await follow_link(page, "new", "new")
    baseline_id = experiment_jobs[0]["resource"].split("/")[-1]
    comparison = await api.get_json(
        f"{experiment_jobs[1]['resource']}/comparison", baseline=baseline_id
    )
    expected_text = "passes" if comparison["passed"] else "does not pass"
    await expect(page.locator(".gate")).to_contain_text(expected_text)


async def test_refresh_pauses_in_a_hidden_tab_and_keeps_the_view_on_a_network_error(page, api):
    await page.clock.install()
    await sign_in(page, api)
    await follow_link(page, "Rules", "Rules")
    await page.evaluate("""() => {
        Object.defineProperty(document, "hidden", { value: true, configurable: true });
        window.fetchCount = 0;
        window.fetch = () => Promise.reject(fetchCount++);
    }""")
    await page.clock.run_for("10:00")
    assert await page.evaluate("fetchCount") == 0
    await page.evaluate("""() => {
        delete document.hidden;
        document.dispatchEvent(new Event("visibilitychange"));
    }""")
    await expect(page.get_by_role("status")).to_contain_text("does not answer")
    await expect(page.get_by_text("No rules yet")).to_be_visible()


async def test_api_reference_sends_no_request_to_another_host(page):
    await page.goto("/docs")
    await page.get_by_text("/measures/breakdown", exact=True).click()
    await expect(page.get_by_text("The smallest changed share of a text")).to_be_visible()
