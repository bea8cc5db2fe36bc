"""Converts the fields of a feedback value to scores, even if its type has changed since."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from evalr.core import MAX_TEXT, ScoreConfig, ScoreDataType, score_values

from app.catalog.feedback_types import FeedbackType

MAX_RATING = 100
"""Integers up to this magnitude count as ratings, and are included in distributions."""


class FieldScore(NamedTuple):
    """The score of one field of a feedback value."""

    field_name: str
    data_type: ScoreDataType
    value: bool | float | str
    is_inferred: bool = False
    """Whether `data_type` comes from the JSON value, because the feedback type does not match."""

    @property
    def number(self) -> float | None:
        """The value in a mean, or `None` for a string."""
        return None if isinstance(self.value, str) else float(self.value)

    @property
    def label(self) -> str | None:
        """The value in a distribution, or `None` for text and for a number that is no rating."""
        match self.value:
            case bool():
                return "true" if self.value else "false"
            case str():
                return self.value if self.data_type == "CATEGORICAL" else None
        is_rating = self.value.is_integer() and abs(self.value) <= MAX_RATING
        return str(int(self.value)) if is_rating else None


def score_fields(feedback_type: FeedbackType, value: Mapping[str, Any]) -> list[FieldScore]:
    """Return evalr's score for each field that matches `feedback_type`, and infer the others.

    A field from another deployment of the application is therefore neither lost nor read as the
    current field of that name. Empty fields, lists and objects have no score.
    """
    configs = {config.field: config for config in feedback_type.score_configs}
    matching_fields: dict[str, Any] = {}
    inferred_scores: list[FieldScore] = []
    for name, field_value in value.items():
        if field_value is None or field_value == "" or isinstance(field_value, list | dict):
            continue
        if name in configs and _is_valid_for_config(field_value, configs[name]):
            matching_fields[name] = field_value
        elif name in configs or name not in feedback_type.schema["properties"]:
            inferred_scores.append(_infer_score(name, field_value))
    typed_values = score_values(feedback_type.model, matching_fields, type_name=feedback_type.name)
    typed_scores = [
        FieldScore(config.field, config.data_type, score_value)
        for config, score_value in typed_values
    ]
    return typed_scores + inferred_scores


def _is_valid_for_config(value: object, config: ScoreConfig) -> bool:
    """Return whether `value` has the data type of `config`. Any string is a valid category."""
    if config.data_type == "CATEGORICAL":
        return isinstance(value, str) or str(value) in config.categories
    return _infer_data_type(value) == config.data_type


def _infer_data_type(value: object) -> ScoreDataType:
    """Return `BOOLEAN` for a bool, `NUMERIC` for a number that fits a float, or else `TEXT`."""
    if isinstance(value, bool):
        return "BOOLEAN"
    fits_float = isinstance(value, int | float) and abs(value) <= sys.float_info.max
    return "NUMERIC" if fits_float else "TEXT"


def _infer_score(field_name: str, value: bool | float | str) -> FieldScore:
    """Build the score of a field that does not match its feedback type, from `value` alone."""
    data_type = _infer_data_type(value)
    if data_type == "NUMERIC":
        value = float(value)
    elif data_type == "TEXT":
        value = str(value)[:MAX_TEXT]
    return FieldScore(field_name, data_type, value, is_inferred=True)
