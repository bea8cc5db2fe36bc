"""Dataset versions, judge versions and the requests to models equal the release's."""

import pytest

from tests.release.recording import assert_no_differences, find_differences


def test_datasets_built_from_the_stored_log_have_the_released_versions(client, recording):
    expected = {name: build["version"] for name, build in recording["dataset_builds"].items()}
    actual = {
        name: client.run_job("/datasets", recipe | {"name": f"{name}-copy"})["result"]["version"]
        for name, recipe in recording["dataset_recipes"].items()
    }
    assert actual == expected


@pytest.mark.parametrize("file_format", ["jsonl", "csv"])
def test_released_exports_import_as_the_same_versions(client, recording, file_format):
    expected, actual = {}, {}
    responses = recording["erased"]  # Earlier exports have examples that an import now leaves out.
    for name in [*recording["dataset_recipes"], "labels"]:
        expected[name] = responses[f"default /datasets/{name}"]["body"]["version"]
        lines = responses[f"default /datasets/{name}/export?format={file_format}"]["body"]
        recipe = recording["dataset_recipes"].get(name, {"feedback_type": "rating"})
        job = client.run_job(
            f"/datasets/{name}-{file_format}/import",
            params={"format": file_format, "feedback_type": recipe.get("feedback_type", "")},
            content="\n".join(lines),
        )
        actual[name] = job["result"]["version"]
    assert actual == expected


def test_judges_saved_from_their_definitions_have_the_released_versions(client, recording):
    released_judges = recording["restored"]["default /judges?limit=1000"]["body"]["items"]
    kinds = {judge["kind"] for judge in released_judges}
    assert kinds == {"llm", "decision", "expression", "remote", "fallback"}
    actual = {
        name: client.request_json("PUT", f"/judges/{name}-copy", definition)["version"]
        for name, definition in recording["judge_definitions"].items()
    }
    assert actual == {judge["name"]: judge["version"] for judge in released_judges}


def test_judges_send_exactly_the_released_model_requests(recording, trial_results):
    expected = {name: trial["model_requests"] for name, trial in recording["trial_results"].items()}
    actual = {name: trial["model_requests"] for name, trial in trial_results.items()}
    providers = {key for requests in expected.values() for request in requests for key in request}
    assert providers == {"openai", "anthropic", "typesafe"}
    assert_no_differences(find_differences(expected, actual))
    assert actual == expected  # A request has no additional keys either.


def test_judges_give_the_released_verdicts(recording, trial_results):
    expected = {
        name: {"result": trial["result"] | {"latency": ..., "error": ...}}
        for name, trial in recording["trial_results"].items()
    }
    assert_no_differences(find_differences(expected, trial_results))
