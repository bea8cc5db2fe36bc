"""Converts a series to flat rows, for Grafana and spreadsheets."""

import csv
import io
from collections.abc import Mapping, Sequence
from typing import Any

from app.measures.schemas import Series, SeriesItem

type FlatRow = dict[str, str | bool | int | float | None]


def flatten_series(series: Series) -> list[FlatRow]:
    """Return one row per period, each with the same columns.

    Callers' text appears only in column names, never at their start, so no cell is a formula.
    """
    rows = [_flatten_item(item) for item in series.items]
    empty_row = dict.fromkeys(column for row in rows for column in row)
    return [empty_row | row for row in rows]


def format_csv(rows: Sequence[FlatRow]) -> str:
    """Return `rows` as CSV with a header line."""
    output = io.StringIO()
    writer = csv.DictWriter(output, fieldnames=rows[0] if rows else ["start"])
    writer.writeheader()
    writer.writerows(rows)
    return output.getvalue()


def _flatten_item(item: SeriesItem) -> FlatRow:
    """Convert one period of a series to a flat row, with columns for each evaluator version."""
    fields = item.model_dump(mode="json")
    completion = fields.pop("completion")
    fields["completion_people"] = completion["people"]
    for evaluator in completion["evaluators"]:
        corrected = evaluator.pop("corrected")
        if corrected:
            evaluator["corrected"] = {
                "rate": corrected["rate"],
                "interval": corrected["interval"],
                "labels": corrected["labels"],
                "threads": corrected["population"]["size"],
            }
        fields[f"completion_{evaluator.pop('name')}@{evaluator.pop('version')}"] = evaluator
    return _flatten_fields(fields, prefix="")


def _flatten_fields(fields: Mapping[str, Any], prefix: str) -> FlatRow:
    """Flatten nested `fields` to columns named by `prefix` and their keys, joined with `_`.

    An `interval` gives the columns `low` and `high`, even if it is `None`.
    """
    row: FlatRow = {}
    for name, value in fields.items():
        if name == "interval":
            row |= _flatten_fields(value or {"low": None, "high": None}, prefix)
        elif isinstance(value, dict):
            row |= _flatten_fields(value, f"{prefix}{name}_")
        else:
            row[prefix + name] = value
    return row
