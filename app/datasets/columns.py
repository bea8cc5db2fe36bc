"""The columns of a dataset as a table, which imports and CSV exports share."""

import re
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from enum import EnumType
from types import NoneType
from typing import Any, Literal, NamedTuple, cast, get_args, get_origin

from evalr.core import ScoreConfig
from pydantic.fields import FieldInfo
from pydantic_core import from_json

from app.catalog.feedback_types import FeedbackType

type DecimalOption = Literal["point", "comma"]
type VerdictColumns = dict[str, VerdictColumn]

EXTRAS_HEADING = "_evalr"
"""The column of an export with whatever the others cannot hold, so that it imports unchanged."""

_DECIMAL_MARKS = {"point": ".", "comma": ","}
_FORMULA_PREFIX = re.compile(r"['\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_AMBIGUOUS_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}(?P<mark>[.,])\d{3}")
_GROUPED_NUMBER = re.compile(
    r"(?P<integer>[+-]?[1-9]\d{0,2}(?P<separator>[.,\s'\u2019])\d{3}(?:(?P=separator)\d{3})*)"
    r"(?:(?!(?P=separator))[.,](?P<fraction>\d+))?"
)


class Column(NamedTuple):
    """The part of an example's record that a column holds, and the field's name in that part."""

    part: Literal["id", "input", "verdict", "extras"]
    name: str

    def __str__(self) -> str:
        return self.name if self.part in ("id", "extras") else f"{self.part}.{self.name}"


ID_COLUMN = Column("id", "id")
EXTRAS_COLUMN = Column("extras", EXTRAS_HEADING)


@dataclass(frozen=True)
class VerdictColumn:
    """Parses the cells of one field of a feedback type, as people and spreadsheets write them."""

    score_config: ScoreConfig | None
    choices: dict[str, Any]
    """The field's allowed values, by their text."""
    field: FieldInfo

    @property
    def is_required(self) -> bool:
        """Whether the field has no default."""
        return self.field.is_required()

    @property
    def is_null_when_empty(self) -> bool:
        """Whether an empty cell means null."""
        if self.is_required:
            return NoneType in get_args(self.field.annotation)
        return self.field.default is None

    def parse_cell(self, cell: str, decimal: DecimalOption | None, default_mark: str) -> Any:
        """Return a cell's value, for the feedback type to validate.

        `default_mark` is the decimal mark that the file's delimiter implies.

        Raises:
            ValueError: The cell is an ambiguous number, and `decimal` is `None`.
        """
        text = cell.strip()
        match self.score_config and self.score_config.data_type:
            case "TEXT":
                return cell
            case "NUMERIC":
                return _normalize_number(text, decimal, default_mark)
            case "CATEGORICAL":
                return self._match_choice(text)
            case "BOOLEAN":
                return text
        try:
            return from_json(text, allow_inf_nan=False)
        except ValueError:
            return cell

    def _match_choice(self, text: str) -> Any:
        """Return the one choice that `text` spells in any case or number format, or else `text`."""
        if text in self.choices:
            return self.choices[text]
        normalized = re.sub(r"(?<=\d)[.,]0+$", "", text.casefold()).replace(",", ".")
        matches = [value for name, value in self.choices.items() if name.casefold() == normalized]
        return matches[0] if len(matches) == 1 else text


def build_verdict_columns(feedback_type: FeedbackType | None) -> VerdictColumns:
    """Return a `VerdictColumn` for each field of `feedback_type`, by name."""
    if feedback_type is None:
        return {}
    score_configs = {config.field: config for config in feedback_type.score_configs}
    return {
        name: VerdictColumn(
            score_configs.get(name), dict(_iterate_choices(field.annotation)), field
        )
        for name, field in feedback_type.model.model_fields.items()
    }


def parse_user_heading(heading: str, verdict_fields: Collection[str]) -> Column:
    """Return the column of a heading that a person wrote, ignoring case, spaces and punctuation."""
    if heading.strip() in verdict_fields:
        return Column("verdict", heading.strip())
    words = _split_words(heading)
    for name in verdict_fields:
        if "".join(_split_words(name)) == "".join(words):
            return Column("verdict", name)
    return ID_COLUMN if words == ["id"] else Column("input", "_".join(words))


def parse_export_heading(heading: str, verdict_fields: Collection[str]) -> Column:
    """Return the column of a heading that `format_export_heading` wrote."""
    heading = unescape_formula(heading)
    part, dot, name = heading.partition(".")
    if dot and (part == "input" or part == "verdict"):
        return Column(part, name)
    if heading == "id":
        return ID_COLUMN
    if heading == EXTRAS_HEADING:
        return EXTRAS_COLUMN
    return Column("verdict" if heading in verdict_fields else "input", heading)


def format_export_heading(column: Column, verdict_fields: Collection[str]) -> str:
    """Return a column's name, prefixed with its part if the name alone would be ambiguous."""
    heading = escape_formula(column.name)
    return heading if parse_export_heading(heading, verdict_fields) == column else str(column)


def escape_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet could run it as a formula."""
    return f"'{text}" if _FORMULA_PREFIX.match(text) else text


def unescape_formula(cell: str) -> str:
    """Remove the apostrophe that `escape_formula` added, if any."""
    return cell[1:] if cell.startswith("'") and _FORMULA_PREFIX.match(cell, 1) else cell


def _split_words(heading: str) -> list[str]:
    """Return the runs of letters and digits in `heading`, in lower case and NFKC form."""
    return re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", heading).lower())


def _iterate_choices(annotation: Any) -> Iterator[tuple[str, Any]]:
    """Yield the text and the value, which may be a number, of each enum member or literal."""
    if isinstance(annotation, EnumType):
        yield from ((str(member.value), member.value) for member in cast(Any, annotation))
    elif get_origin(annotation) is Literal:
        yield from ((str(value), value) for value in get_args(annotation) if value is not None)
    else:
        for argument in get_args(annotation):
            yield from _iterate_choices(argument)


def _normalize_number(text: str, decimal: DecimalOption | None, default_mark: str) -> str:
    """Return a number's text with a decimal point and no thousands separators."""
    text = text.replace("\u2212", "-")
    decimal_mark = _DECIMAL_MARKS[decimal] if decimal else default_mark
    if ambiguous := _AMBIGUOUS_NUMBER.fullmatch(text):
        if ambiguous["mark"] == decimal_mark:
            return text.replace(",", ".")
        if decimal is None:
            raise ValueError(
                f"is `{text}`, which could be a fraction or thousands; "
                "add `decimal=point` or `decimal=comma` to the request"
            )
    if grouped := _GROUPED_NUMBER.fullmatch(text):
        integer = grouped["integer"].replace(grouped["separator"], "")
        return f"{integer}.{grouped['fraction']}" if grouped["fraction"] else integer
    return text.replace(",", ".")
