"""Prints an experiment or a comparison as tables. Users' text is never interpreted as markup."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from app.cli.api_client import JsonObject

LOG_WIDTH_COLUMNS = 160
"""The width of output that does not go to a terminal, such as a CI log."""

MAX_REGRESSIONS = 5
MAX_TEXT_LENGTH = 200

_DIFFERENCE_HEADINGS = ("Baseline", "Candidate", "Difference", "95% interval")


def print_experiment(experiment: JsonObject) -> None:
    """Print an experiment's mean scores, item counts and notes."""
    console = _create_console()
    console.print(f"Experiment {experiment['id']}")
    score_rows = [
        (score["judge"], score["name"], _format_number(score["mean"]), score["n"])
        for score in experiment["scores"]
    ]
    console.print(_build_table(("Judge", "Score", "Mean", "n"), score_rows))
    counts = experiment["counts"] | {"unscored": experiment["unscored"]}
    console.print(_build_table(list(counts), [list(counts.values())]))
    for note in experiment["notes"]:
        console.print(f"Note: {note}")


def print_comparison(comparison: JsonObject) -> None:
    """Print a comparison's scores, failures, usage and regressions, then the gate's result."""
    console = _create_console()
    console.print(f"Experiment {comparison['candidate']} against {comparison['baseline']}")
    headings = (
        "Judge",
        "Score",
        "Pairs",
        *_DIFFERENCE_HEADINGS,
        "p",
        "Better",
        "Worse",
        "Conclusion",
    )
    console.print(_build_table(headings, map(_build_score_row, comparison["scores"])))
    failures = comparison["failures"]
    count_rows = [(side, *failures[side].values()) for side in ("baseline", "candidate")]
    console.print(_build_table(("Items", *failures["baseline"]), count_rows))
    usage_rows = [
        (usage["name"], *_format_difference(usage))
        for usage in comparison["usage"]
        if usage["pairs"]
    ]
    if usage_rows:
        console.print(_build_table(("Per item", *_DIFFERENCE_HEADINGS), usage_rows))
    if regressions := comparison["regressions"][:MAX_REGRESSIONS]:
        headings = ("Worst regressions", "Request", "Baseline", "Candidate")
        console.print(_build_table(headings, map(_build_regression_row, regressions)))
    for note in comparison["notes"]:
        console.print(f"Note: {note}")
    result, color = ("PASSED", "green") if comparison["passed"] else ("FAILED", "red")
    console.print(result, style=f"bold {color}")
    for reason in comparison["reasons"]:
        console.print(f"- {_sanitize_line(reason['detail'])}")


def _create_console() -> Console:
    """Create a Rich console without markup, `LOG_WIDTH_COLUMNS` wide unless it is a terminal."""
    width = None if Console().is_terminal else LOG_WIDTH_COLUMNS
    return Console(width=width, markup=False, emoji=False, highlight=False)


def _build_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Build a Rich table whose cells are sanitized plain text. `None` gives an empty cell."""
    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=box.ROUNDED)
    for row in rows:
        table.add_row(*(Text(_sanitize_line("" if cell is None else str(cell))) for cell in row))
    return table


def _sanitize_line(text: str) -> str:
    """Truncate `text`, and replace its line breaks and terminal control characters with spaces."""
    line = "".join(character if character.isprintable() else " " for character in text)
    return line if len(line) <= MAX_TEXT_LENGTH else f"{line[: MAX_TEXT_LENGTH - 1]}…"


def _format_number(value: float | None, *, signed: bool = False) -> str:
    """Format `value` with 3 significant digits, or as an integer from 1,000. `None` gives `""`."""
    if value is None:
        return ""
    sign = "+" if signed else ""
    return f"{value:{sign},.0f}" if abs(value) >= 1000 else f"{value:{sign}.3g}"


def _format_difference(paired: JsonObject) -> tuple[str, ...]:
    """Format a paired comparison as four cells: baseline, candidate, difference and interval."""
    bounds = (paired["interval"] or {}).values()
    return (
        _format_number(paired["baseline"]),
        _format_number(paired["candidate"]),
        _format_number(paired["difference"], signed=True),
        " to ".join(_format_number(bound, signed=True) for bound in bounds),
    )


def _build_score_row(score: JsonObject) -> tuple[object, ...]:
    """Return the table cells that compare one score between the baseline and the candidate."""
    return (
        score["judge"],
        score["name"],
        score["pairs"],
        *_format_difference(score),
        _format_number(score["p_value"]),
        score["better"],
        score["worse"],
        score["conclusion"].replace("_", " "),
    )


def _build_regression_row(regression: JsonObject) -> tuple[object, ...]:
    """Return a regression's cells: its example and change, the request, and each side's reply."""
    baseline, candidate = regression["baseline"], regression["candidate"]
    if regression["name"]:
        change = f"{regression['name']} {_format_number(regression['difference'], signed=True)}"
    else:
        change = candidate["status"]
    output = baseline["output"] or candidate["output"]
    return (
        f"{regression['example_id']}: {change}",
        output["request"] if output else "",
        _summarize_item(baseline),
        _summarize_item(candidate),
    )


def _summarize_item(item: JsonObject) -> str:
    """Return the item's error if it failed, and otherwise the agent's last message."""
    if item["status"] in ("failed", "timed_out"):
        return item["errors"][0]["detail"]
    return item["output"]["message"] or f"({item['status']}, with no message)"
