"""`evalr-server experiment`: the gate for CI. It is a client of a running service."""

import json
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

commands = typer.Typer()

CANDIDATE_SYNTAX = "ENDPOINT/NAME, model:NAME or recorded"
EXIT_GATE_FAILED = 1
EXIT_COULD_NOT_RUN = 2

InstructionsFile = Annotated[
    Path | None, typer.Option(exists=True, dir_okay=False, help="A file, for model:NAME.")
]


def _parse_candidate(text: str, instructions_file: Path | None) -> dict[str, Any]:
    """Convert the value of `--candidate` or `--baseline` to a request's `candidate`."""
    endpoint, _, name = text.partition("/")
    if text.startswith("model:"):
        try:
            instructions = instructions_file.read_text("utf-8-sig") if instructions_file else ""
        except UnicodeDecodeError:
            raise typer.BadParameter(f"save {instructions_file} as UTF-8") from None
        return {"kind": "model", "model": text.removeprefix("model:"), "instructions": instructions}
    if instructions_file:
        raise typer.BadParameter(f"instructions are for model:NAME, and `{text}` is not one")
    if text == "recorded":
        return {"kind": "recorded"}
    if endpoint and name:
        return {"kind": "remote", "endpoint": endpoint, "name": name}
    raise typer.BadParameter(f"`{text}` is not {CANDIDATE_SYNTAX}")


def _drop_empty_fields(**fields: Any) -> dict[str, Any]:
    """Return `fields` without those that are `None`, `[]` or `{}`."""
    return {name: value for name, value in fields.items() if value not in (None, [], {})}


@commands.command("experiment")
def run_experiment(
    candidate: Annotated[str, typer.Option(help=f"{CANDIDATE_SYNTAX}.")],
    api_key: Annotated[str, typer.Option(envvar="EVALR_API_KEY", help="An admin key.")],
    baseline: Annotated[
        str | None, typer.Option(help="An experiment's id, or another candidate to run first.")
    ] = None,
    dataset: Annotated[str | None, typer.Option(help="NAME or NAME@VERSION.")] = None,
    split: Annotated[str | None, typer.Option(help="train, validate or test.")] = None,
    judge: Annotated[list[str] | None, typer.Option(help="Repeat for several.")] = None,
    name: Annotated[
        str | None, typer.Option(help="The experiment's name. By default the candidate.")
    ] = None,
    label: Annotated[
        list[str] | None, typer.Option(help="NAME=VALUE, stored with the experiment.")
    ] = None,
    instructions: InstructionsFile = None,
    baseline_instructions: InstructionsFile = None,
    repetitions: int | None = None,
    concurrency: int | None = None,
    timeout: Annotated[str | None, typer.Option(help="For each replay, such as 90s.")] = None,
    max_cost: Annotated[float | None, typer.Option(help="In USD, for each run.")] = None,
    max_evaluations: Annotated[int | None, typer.Option(help="For each run.")] = None,
    margin: Annotated[
        list[str] | None, typer.Option(help="How much worse a mean may be: 0.1, or SCORE:0.1.")
    ] = None,
    lower_is_better: Annotated[list[str] | None, typer.Option(help="A score's name.")] = None,
    higher_is_better: Annotated[list[str] | None, typer.Option(help="A choice's name.")] = None,
    allow_shared_failures: Annotated[
        bool,
        typer.Option("--allow-shared-failures", help="Pass items that fail in the baseline too."),
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the API's response.")] = False,
    url: Annotated[str, typer.Option(envvar="EVALR_URL")] = "http://127.0.0.1:8000",
) -> None:
    """Run an experiment and compare it with a baseline.

    It exits with 1 when the gate fails, and with 2 when it could not run.

    If the baseline is an experiment's id, its dataset and judges are the defaults.
    """
    from app.cli.api_client import CommandError
    from app.cli.experiment_client import ExperimentClient
    from app.cli.experiment_report import print_comparison, print_experiment

    shared_fields = _drop_empty_fields(
        dataset=dataset,
        split=split,
        judges=judge,
        repetitions=repetitions,
        concurrency=concurrency,
        timeout=timeout,
        budget=_drop_empty_fields(max_cost=max_cost, max_evaluations=max_evaluations),
        labels={key: value for key, _, value in (text.partition("=") for text in label or [])},
    )
    criteria = _drop_empty_fields(
        margin=margin,
        lower_is_better=lower_is_better,
        higher_is_better=higher_is_better,
        allow_shared_failures=allow_shared_failures,
        judges=[reference.partition("@")[0] for reference in judge or []],
    )
    request = shared_fields | {
        "name": name or candidate,
        "candidate": _parse_candidate(candidate, instructions),
    }
    # CI stops a cancelled build with SIGTERM, which must cancel the job as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with ExperimentClient(url, api_key) as client:
            if baseline is None:
                result = client.run_experiment(request)
                counts = result["counts"]
                has_passed = not (result["unscored"] or counts["failed"] or counts["timed_out"])
            else:
                if baseline.startswith("exp_") and "/" not in baseline:
                    baseline_experiment = client.fetch_experiment(baseline)
                else:
                    baseline_candidate = _parse_candidate(baseline, baseline_instructions)
                    baseline_experiment = client.run_experiment(
                        shared_fields | {"name": baseline, "candidate": baseline_candidate}
                    )
                result = client.run_against_baseline(request, baseline_experiment, criteria)
                has_passed = result["passed"]
    except CommandError as error:
        print(f"evalr-server: {error}", file=sys.stderr)
        raise typer.Exit(EXIT_COULD_NOT_RUN) from None
    if as_json:
        print(json.dumps(result, indent=2))
    elif baseline:
        print_comparison(result)
    else:
        print_experiment(result)
    raise typer.Exit(0 if has_passed else EXIT_GATE_FAILED)
