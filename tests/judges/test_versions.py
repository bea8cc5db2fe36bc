"""Saving, reading, selecting, trying and deleting judges."""

import pytest

from tests.harness.api import assert_problem
from tests.harness.simulation import Rating, read_wire_log, simulate_workspace
from tests.judges.helpers import (
    QUALITY_TYPE,
    define_chain,
    define_decision_judge,
    define_expression_judge,
    define_llm_judge,
    save_judge,
    try_judge,
)


def extend_quality_type(**fields):
    """Return the feedback type `quality` with `fields` added or replaced."""
    schema = QUALITY_TYPE["schema"]
    return QUALITY_TYPE | {"schema": schema | {"properties": schema["properties"] | fields}}


async def test_version_changes_only_with_what_affects_verdicts(api):
    async def save_version(definition):
        return (await save_judge(api, definition))["version"]

    await api.request_json("PUT", "/inputs/text", {"fields": {"text": "reply"}})
    first = await save_version(define_llm_judge(input="text"))
    assert await save_version(define_llm_judge(input="text", reasoning=False)) == first

    changes = [{"instructions": "Be kind."}, {"model": "large"}, {"reasoning": True}]
    changes += [{"temperature": 0}, {"input": "turn"}]
    versions = [first] + [
        await save_version(define_llm_judge(input="text") | change) for change in changes
    ]
    await api.request_json("PUT", "/inputs/text", {"fields": {"text": "request"}})
    versions.append(await save_version(define_llm_judge(input="text")))
    reworded_type = extend_quality_type(
        correct={"type": "boolean", "description": "Whether it is sourced"}
    )
    await api.request_json("PUT", "/feedback-types/quality", reworded_type)
    versions.append(await save_version(define_llm_judge(input="text")))

    assert len(set(versions)) == len(versions)
    items = await api.list_items("/judges/judge/versions", limit=3)
    assert [item["version"] for item in items] == versions[::-1]
    assert [item["selected"] for item in items] == [True] + [False] * 7


async def test_old_version_is_unchanged_and_can_be_selected_again(api):
    old_version = (await save_judge(api, define_expression_judge("2")))["version"]
    await save_judge(api, define_expression_judge("5"))
    await api.request_json("DELETE", "/feedback-types/quality")

    assert (await try_judge(api))["value"]["rating"] == 5
    assert (await try_judge(api, judge=f"judge@{old_version}"))["value"]["rating"] == 2
    assert (await api.get_json(f"/judges/judge@{old_version}"))["fields"]["rating"] == "2"

    await api.request_json("PUT", "/judges/judge/selection", {"version": old_version})
    assert_problem(await api.put("/judges/judge/selection", json={"version": "none"}), 404)
    assert (await try_judge(api))["version"] == old_version
    assert [item["version"] for item in await api.list_items("/judges")] == [old_version]


async def test_chain_pins_member_versions_and_blocks_their_deletion(api):
    old_version = (await save_judge(api, define_expression_judge("2"), "member"))["version"]
    saved = await save_judge(api, define_chain("member"))
    await save_judge(api, define_expression_judge("5"), "member")

    assert saved["judges"] == [f"member@{old_version}"]
    assert (await try_judge(api))["value"]["rating"] == 2
    assert (await save_judge(api, define_chain("member")))["version"] != saved["version"]
    assert_problem(await api.delete("/judges/member"), 409, "in_use")
    assert_problem(await api.delete(f"/judges/member@{old_version}"), 409, "in_use")

    await api.request_json("DELETE", f"/judges/judge@{saved['version']}")
    await api.request_json("DELETE", f"/judges/member@{old_version}")
    await api.request_json("DELETE", "/judges/judge")
    assert [item["name"] for item in await api.list_items("/judges")] == ["member"]


async def test_rule_blocks_the_deletion_of_the_judge_and_of_the_version_that_it_names(api):
    pinned, unused, _ = [
        (await save_judge(api, define_expression_judge(rating, input="turn")))["version"]
        for rating in "123"
    ]
    await api.request_json("PUT", "/rules/pinning", {"judges": [f"judge@{pinned}"]})

    for ref in ("judge", f"judge@{pinned}"):
        assert "rule `pinning`" in assert_problem(await api.delete(f"/judges/{ref}"), 409, "in_use")
    await api.request_json("DELETE", f"/judges/judge@{unused}")


async def test_chain_that_is_nested_too_deep_is_rejected(api):
    await save_judge(api, define_expression_judge(), "level-0")
    for depth in (1, 2, 3):
        await save_judge(api, define_chain(f"level-{depth - 1}"), f"level-{depth}")

    response = await api.put("/judges/level-4", json=define_chain("level-3"))

    assert "nested 4 deep" in assert_problem(response, 422)


async def test_invalid_definition_is_rejected_on_save(api):
    text_schema = {"type": "string"}
    types = {
        "listed": extend_quality_type(tags={"type": "array", "items": text_schema}),
        "reasoned": extend_quality_type(reasoning=text_schema),
        "wordy": QUALITY_TYPE
        | {"schema": {"properties": {"why": text_schema}, "required": ["why"]}},
    }
    for name, body in types.items():
        await api.request_json("PUT", f"/feedback-types/{name}", body)
    await api.request_json("PUT", "/inputs/rating", {"fields": {"rating": "reply"}})
    await save_judge(api, define_expression_judge(input="turn"), "on-turns")
    await save_judge(api, define_expression_judge(input="transcript"), "on-threads")
    await save_judge(api, define_llm_judge(feedback_type="task_completion"), "completion")
    cases = [
        (define_llm_judge("missing"), "there is no model `missing`"),
        (define_llm_judge("private"), "there is no model `private`"),
        (define_llm_judge("openai:gpt-5-mini"), "there is no model"),
        (define_llm_judge("jev"), "suits the kind `decision`"),
        (define_llm_judge(feedback_type="missing"), "no feedback type `missing`"),
        (define_llm_judge(input="missing"), "no input `missing`"),
        (define_llm_judge(feedback_type="listed"), "`tags`"),
        (define_llm_judge(feedback_type="reasoned"), "`reasoning`"),
        (define_llm_judge(input="rating"), "`rating`, as the verdict does"),
        (define_llm_judge(base_url="http://127.0.0.1:1"), "base_url"),
        (define_decision_judge("small"), "suits the kind `llm`"),
        (define_decision_judge(feedback_type="wordy"), "cannot fill"),
        (define_expression_judge("4 +"), "not valid CEL"),
        (define_expression_judge("nope(reply)"), "not valid CEL"),
        (define_expression_judge("size(replly)", input="turn"), "the variables are"),
        (define_expression_judge("'four'"), "gives string"),
        (define_expression_judge(hand_off_when="1"), "true or false"),
        (define_expression_judge() | {"fields": {"rating": "4"}}, "fields.correct"),
        (define_expression_judge() | {"fields": {"stars": "4"}}, "fields.stars"),
        (define_chain("missing"), "no judge `missing`"),
        (define_chain("on-turns", "on-threads"), "does not read `turn`"),
        (define_chain("on-turns", "completion"), "does not give `quality`"),
        ({"kind": "oracle"}, "needs a `kind`"),
        ({"kind": ["llm"]}, "needs a `kind`"),
    ]
    for definition, cause in cases:
        response = await api.put("/judges/judge", json=definition)
        assert cause in assert_problem(response, 422), definition
    assert_problem(await api.get("/judges/judge"), 404)


@pytest.mark.parametrize(
    ("rating", "code"), [("9", "invalid_verdict"), ("int(reply)", "expression_failed")]
)
async def test_invalid_expression_value_fails_the_evaluation(api, rating, code):
    await save_judge(api, define_expression_judge(rating))

    assert (await try_judge(api))["error"]["code"] == code


async def test_trial_on_a_target_records_nothing(api):
    log = await read_wire_log(await simulate_workspace(60, seed=1))
    await api.register_feedback_types(Rating)
    await api.send_envelopes(log)
    run_id = next(
        envelope["run_id"] for envelope in log if envelope["event"]["type"] == "run_ended"
    )
    fields = {"stars": "3", "comment": "reply"}
    await save_judge(
        api,
        define_expression_judge() | {"feedback_type": "rating", "input": "turn", "fields": fields},
    )

    def build_trial_request(run_id):
        return {"workspace_id": "w", "target": {"kind": "turn", "run_id": run_id}}

    result = await api.request_json("POST", "/judges/judge/try", build_trial_request(run_id))

    context = await api.get_json("/workspaces/w/context", run_id=run_id, input="turn")
    assert result["input"] == context["input"]
    assert result["value"]["comment"] == context["reply"]
    assert await api.list_items("/workspaces/w/verdicts") == []
    assert_problem(await api.post("/judges/judge/try", json=build_trial_request("missing")), 404)
    response = await api.post("/judges/judge/try", json={"input": context["input"] | {"repy": ""}})
    assert "input.repy" in assert_problem(response, 422)


async def test_judges_are_isolated_between_tenants(api, other_api):
    saved = await save_judge(api, define_expression_judge())

    assert await other_api.list_items("/judges") == []
    for path in ("", f"@{saved['version']}", "/versions", "/measurements", "/agreement"):
        assert_problem(await other_api.get(f"/judges/judge{path}"), 404)
    assert_problem(await other_api.delete("/judges/judge"), 404)
