"""Reads entries from CSV, as people, spreadsheets and the CSV export write it."""

import csv
import io
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from typing import Any

from app.base.errors import InvalidRequest
from app.base.text import parse_json
from app.datasets.columns import (
    EXTRAS_COLUMN,
    EXTRAS_HEADING,
    Column,
    DecimalOption,
    VerdictColumns,
    parse_export_heading,
    parse_user_heading,
    unescape_formula,
)
from app.datasets.imports.entries import Entry, EntryError
from app.datasets.records import Record
from app.datasets.schemas import ImportOptions
from app.inputs.definitions import get_field_name_error

DELIMITERS = "\t;,|"
"""In order of precedence: a heading may contain a comma, but is unlikely to contain a tab."""
HEADER_SEARCH_LINE_COUNT = 100
MAX_HEADER_LENGTH = 20_000


def read_csv_entries(
    text: str, verdict_columns: VerdictColumns, options: ImportOptions
) -> Iterator[Entry]:
    """Yield an entry for each non-blank row below the header, numbered as in a spreadsheet.

    Raises:
        InvalidRequest: The header is missing or invalid, or `text` is not valid CSV.
    """
    # The default limit is 128 KB a cell. It is process-wide, and other threads may be reading, so
    # it is not restored.
    csv.field_size_limit(sys.maxsize)
    # `StringIO` would use four bytes a character.
    lines = io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8", newline=None)
    first_lines = list(islice(lines, HEADER_SEARCH_LINE_COUNT))
    delimiters = options.delimiter or DELIMITERS
    header_index = _find_header_index(first_lines, verdict_columns, delimiters)
    row_number = header_index
    try:
        delimiter, rows = _open_reader(chain(first_lines[header_index:], lines), delimiters)
        headings = next(rows)
        row_number += 1
        columns = _parse_header(headings, verdict_columns, row_number)
        default_mark = "," if delimiter == ";" else "."
        parser = _RowParser(columns, verdict_columns, options.decimal, default_mark)
        heading_by_field = {
            str(column): heading.strip()
            for column, heading in zip(columns, headings, strict=True)
            if column
        }
        for cells in rows:
            row_number += 1
            if any(map(str.strip, cells)):
                yield Entry(f"row {row_number}", parser.parse_row(cells), heading_by_field)
    except csv.Error as error:
        hint = 'a quoted cell must end with a quote, and a quote inside it is written twice ("")'
        raise InvalidRequest.for_field(
            f"row {row_number + 1}", f"is not valid CSV ({error}): {hint}"
        ) from None


def _open_reader(lines: Iterator[str], delimiters: str) -> tuple[str, Iterator[list[str]]]:
    """Detect the first line's delimiter, and return it with a reader of all the lines."""
    first_line = next(lines)
    sniffer = csv.Sniffer()
    sniffer.preferred = list(delimiters)
    dialect = sniffer.sniff(first_line, delimiters)
    return dialect.delimiter, csv.reader(
        chain([first_line], lines),
        delimiter=dialect.delimiter,
        skipinitialspace=dialect.skipinitialspace,
        strict=True,
    )


def _find_header_index(lines: list[str], verdict_columns: VerdictColumns, delimiters: str) -> int:
    """Return the index of the first line of several cells that names `id` or a verdict field.

    Two other kinds of line do so too, and are skipped. A title, such as `Rating, March`, has fewer
    cells than the header below it. A data row, such as `Paris,correct`, fits the line above it.
    """
    columns_named_like_a_choice = {
        Column("verdict", name)
        for name, column in verdict_columns.items()
        if name.casefold() in map(str.casefold, column.choices)
    }
    candidates = [
        (index, _find_known_columns(line, verdict_columns, delimiters))
        for index, line in enumerate(lines)
        if re.search(r"\w", line)
    ]
    for (index, columns), (_, next_columns) in pairwise([*candidates, (0, set())]):
        if not columns:
            continue
        may_be_data_row = index > 0 and columns <= columns_named_like_a_choice
        if may_be_data_row and _can_be_header(lines[index - 1 :], delimiters):
            continue
        may_be_title = columns <= next_columns and any(
            column.part == "verdict" for column in next_columns
        )
        if not may_be_title or _can_be_header(lines[index:], delimiters):
            return index
    names = ", ".join(f"`{name}`" for name in ("id", *verdict_columns))
    raise InvalidRequest.for_field(
        "body",
        f"has no header: a row that names the input's columns, and any of {names}, "
        "between commas, semicolons or tabs",
    )


def _find_known_columns(line: str, verdict_columns: VerdictColumns, delimiters: str) -> set[Column]:
    """Return the id and verdict columns that `line` names, if it has several non-blank cells."""
    if len(line) >= MAX_HEADER_LENGTH:
        return set()
    cells = re.split(f"[{re.escape(delimiters)}]", line)
    columns = [parse_user_heading(cell, verdict_columns) for cell in cells]
    named_columns = [column for column in columns if column.name]
    if len(named_columns) < 2:
        return set()
    return {column for column in named_columns if column.part != "input"}


def _can_be_header(lines: list[str], delimiters: str) -> bool:
    """Return whether the first row may be a header: the next has 2 or more cells, but no extra."""
    if len(lines[0]) >= MAX_HEADER_LENGTH:
        return False
    try:
        _, rows = _open_reader(iter(lines), delimiters)
        cell_counts = (sum(1 for cell in cells if cell.strip()) for cells in rows)
        header_cell_count, row_cell_count = islice(filter(None, cell_counts), 2)
    except csv.Error, ValueError:
        return False
    return 1 < row_cell_count <= header_cell_count


def _parse_header(
    headings: list[str], verdict_columns: VerdictColumns, row_number: int
) -> list[Column | None]:
    """Return each heading's column, or `None` for a blank heading, or raise `InvalidRequest`."""

    def build_error(heading: str, message: str) -> InvalidRequest:
        return InvalidRequest.for_field(f"row {row_number}, column `{heading.strip()}`", message)

    parse_heading = parse_export_heading if EXTRAS_HEADING in headings else parse_user_heading
    columns = [
        parse_heading(heading, verdict_columns) if heading.strip() else None for heading in headings
    ]
    for index, (heading, column) in enumerate(zip(headings, columns, strict=True)):
        if column is None:
            continue
        if column in columns[:index]:
            raise build_error(heading, "is there twice; rename or remove one")
        if column.part == "input" and (message := get_field_name_error(column.name)):
            raise build_error(heading, f"names a field of the input, so it {message}")
        if column.part == "verdict" and column.name not in verdict_columns:
            raise build_error(heading, "is not a field of the feedback type")
    present_fields = [column.name for column in columns if column and column.part == "verdict"]
    missing_fields = [
        name
        for name, column in verdict_columns.items()
        if column.is_required and name not in present_fields
    ]
    if missing_fields or (verdict_columns and not present_fields):
        header = ", ".join(f"`{heading}`" for heading in headings if heading)
        raise build_error(
            (missing_fields or list(verdict_columns))[0],
            f"is missing, and the feedback type needs it; the header has {header}",
        )
    return columns


@dataclass(frozen=True)
class _RowParser:
    """Converts the rows below one header to records."""

    columns: list[Column | None]
    verdict_columns: VerdictColumns
    decimal: DecimalOption | None
    default_mark: str

    def parse_row(self, cells: list[str]) -> Record | EntryError:
        """Return a row's record, or its first error."""
        try:
            return self._build_record(self._index_cells_by_column(cells))
        except EntryError as error:
            return error

    def _index_cells_by_column(self, cells: list[str]) -> dict[Column, str]:
        """Map each column to its cell, or raise `EntryError` for a missing, extra or NUL cell."""
        cell_by_column: dict[Column, str] = {}
        for index, cell in enumerate(cells):
            column = self.columns[index] if index < len(self.columns) else None
            if column:
                if "\x00" in cell:
                    raise EntryError(str(column), "has a NUL character, which cannot be stored")
                cell_by_column[column] = cell
            elif cell.strip():
                hint = "name the column, or quote the cell that has a delimiter in it"
                raise EntryError(str(index + 1), f"has a value but no heading; {hint}")
        # Some programs drop a row's trailing empty cells, so a verdict's cell may be missing.
        for column in self.columns[len(cells) :]:
            if column and column.part != "verdict":
                raise EntryError(str(column), f"is missing: the row has only {len(cells)} cells")
        return cell_by_column

    def _build_record(self, cell_by_column: dict[Column, str]) -> Record:
        """Convert one row's cells to an example record, or raise `EntryError`."""
        extras_cell = cell_by_column.pop(EXTRAS_COLUMN, None)
        is_export = extras_cell is not None
        extras = _parse_extras_cell(extras_cell) if extras_cell else {}
        json_columns = extras.pop("json", [])
        record: Record = {"input": {}, "verdict": {} if self.verdict_columns else None}
        for column, cell in cell_by_column.items():
            text = unescape_formula(cell) if is_export else cell
            fields = record if column.part == "id" else record[column.part]
            if str(column) in json_columns:
                fields[column.name] = _parse_json_cell(column, text)
            elif column.part == "input":
                fields[column.name] = text
            elif column.part == "id":
                if not text.strip():
                    raise EntryError("id", "is empty; give every row an id, or remove the column")
                record["id"] = text.strip()
            elif text.strip():
                fields[column.name] = self._parse_verdict_cell(column, text)
        if "verdict" not in extras:
            self._fill_required_fields(record["verdict"])
        return record | extras

    def _parse_verdict_cell(self, column: Column, text: str) -> Any:
        """Return a verdict cell's value, or raise `EntryError` if it is an ambiguous number."""
        verdict_column = self.verdict_columns[column.name]
        try:
            return verdict_column.parse_cell(text, self.decimal, self.default_mark)
        except ValueError as error:
            raise EntryError(str(column), str(error)) from None

    def _fill_required_fields(self, verdict: dict[str, Any]) -> None:
        """Set the missing required fields to `None`, or raise `EntryError` if one forbids that."""
        for name, column in self.verdict_columns.items():
            if name not in verdict and column.is_required:
                if not column.is_null_when_empty:
                    raise EntryError(f"verdict.{name}", "is empty; fill it in, or remove the row")
                verdict[name] = None


def _parse_extras_cell(cell: str) -> dict[str, Any]:
    """Parse an export's JSON cell of the fields that have no column, or raise `EntryError`."""
    extras = _parse_json_cell(EXTRAS_COLUMN, cell)
    if not isinstance(extras, dict) or not isinstance(extras.get("json", []), list):
        raise EntryError(EXTRAS_HEADING, "is not as the export wrote it")
    return {name: value for name, value in extras.items() if name not in ("id", "input")}


def _parse_json_cell(column: Column, cell: str) -> Any:
    """Parse `cell` as JSON, or raise an `EntryError` that names `column`."""
    try:
        return parse_json(cell.encode())
    except InvalidRequest as error:
        hint = "a spreadsheet truncates cells at 32,767 characters"
        raise EntryError(str(column), f"{error.errors[0].message} ({hint})") from None
