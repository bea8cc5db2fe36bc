"""`remote` judges, behind the connector's real router."""

from evalr_connector import Judge
from tests.harness.api import assert_problem
from tests.judges.helpers import GOOD_VERDICT, import_examples, save_judge, try_judge
from tests.judges.remote_judge import REMOTE_DEFINITION, judge_geography, serve_judges


async def test_remote_function_can_judge_hand_off_and_fail(api, endpoint_port):
    async with serve_judges(endpoint_port, judge_geography):
        await save_judge(api, REMOTE_DEFINITION)
        judged = await try_judge(api)
        handed_off = await try_judge(api, {"reply": ""})
        failed = await try_judge(api, {"reply": "Atlantis"})

    assert (judged["value"], judged["cost"]) == (GOOD_VERDICT, None)
    assert handed_off["status"] == "handed_off"
    assert "no such place" in failed["error"]["detail"]


async def test_evaluation_fails_after_the_remote_version_changes(api, endpoint_port):
    await import_examples(api, [({"reply": "Porto"}, GOOD_VERDICT)])
    async with serve_judges(endpoint_port, Judge(judge_geography, version="1")):
        first = await save_judge(api, REMOTE_DEFINITION)

    async with serve_judges(endpoint_port, Judge(judge_geography, version="2")):
        error = (await try_judge(api))["error"]
        submitted_job = await api.request_json(
            "POST", "/judges/judge/measurements", {"dataset": "labels"}
        )
        job = await api.wait_for_job(submitted_job)
        second = await save_judge(api, REMOTE_DEFINITION)
        assert (await try_judge(api))["value"] == GOOD_VERDICT

    assert error["code"] == job["error"]["code"] == "version_changed"
    assert "Save the remote judge again" in error["detail"]
    assert [details["pins"]["remote_version"] for details in (first, second)] == ["1", "2"]
    assert first["version"] != second["version"]


async def test_saving_validates_the_definition_against_the_application(api, endpoint_port):
    async def get_error_detail(**changes):
        return assert_problem(await api.put("/judges/judge", json=REMOTE_DEFINITION | changes), 422)

    assert "could not be reached" in await get_error_detail()
    async with serve_judges(endpoint_port, judge_geography):
        assert "serves judge_geography" in await get_error_detail(name="history")
        assert "no endpoint `other`" in await get_error_detail(endpoint="other")
        assert "lacks reply" in await get_error_detail(input="transcript")
        assert "gives rating" in await get_error_detail(feedback_type="task_completion")


async def test_max_cost_is_rejected_for_a_remote_judge(api, endpoint_port):
    await import_examples(api, [({"reply": "Porto"}, GOOD_VERDICT)])
    async with serve_judges(endpoint_port, judge_geography):
        await save_judge(api, REMOTE_DEFINITION)

    body = {"dataset": "labels", "budget": {"max_cost": 1}}
    assert "remote" in assert_problem(await api.post("/judges/judge/measurements", json=body), 422)
