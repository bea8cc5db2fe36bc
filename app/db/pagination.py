"""Keyset pagination, which returns each row once even while rows are being inserted."""

import base64
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from string.templatelib import Template
from typing import Annotated, Any, Self

import sqlalchemy as sa
from pydantic import BaseModel, Field, TypeAdapter
from pydantic_core import to_json

from app.base.errors import InvalidRequest
from app.base.identifiers import MAX_BIGINT
from app.db.pool import Connection, Row
from app.db.statements import build_sql, fetch_rows

MAX_PAGE_SIZE = 1000

_BIGINT: Any = Annotated[int, Field(ge=-MAX_BIGINT, le=MAX_BIGINT)]


class Page[T](BaseModel):
    """One page of a list. Routes return a subclass, since client generators need a plain name."""

    items: list[T]
    next_cursor: str | None = Field(description="Gives the next page; `null` after the last")

    @classmethod
    def from_page(cls, page: Page[T], **fields: Any) -> Self:
        """Build this subclass from a generic page and the `fields` that the subclass adds."""
        return cls(items=page.items, next_cursor=page.next_cursor, **fields)


@dataclass(frozen=True)
class PageRequest:
    """The `limit` and `cursor` parameters of a list request."""

    limit: int = 100
    cursor: str | None = None


async def fetch_page[T](
    conn: Connection,
    query: sa.Select[*tuple[Any, ...]] | Template,
    request: PageRequest,
    *,
    order_by: Sequence[sa.ColumnElement[Any]],
    build_item: Callable[[Row], T],
    descending: bool = False,
) -> Page[T]:
    """Fetch the requested page of `query`, converting each row with `build_item`.

    `order_by` lists named, typed, non-null columns that `query` selects and that together are
    unique. For a template, they are `sa.column(name, type)`.
    """
    if isinstance(query, Template):
        query = sa.select(sa.text("*")).select_from(build_sql(t"({query}) AS items"))
    if request.cursor:
        query = query.where(_build_cursor_condition(request.cursor, order_by, descending))
    ordering = [column.desc() if descending else column for column in order_by]
    rows = await fetch_rows(conn, query.order_by(*ordering).limit(request.limit + 1))

    def get_sort_key(row: Row) -> object:
        values = [row[column.name] for column in order_by]
        return values if len(values) > 1 else values[0]

    page = build_page(rows, request, get_sort_key)
    items = [build_item(row) for row in page.items]
    return Page.model_construct(items=items, next_cursor=page.next_cursor)


def paginate_by_name[T](
    items: Iterable[T], request: PageRequest, get_name: Callable[[T], str]
) -> Page[T]:
    """Return the requested page of in-memory `items`, in the order of their unique names."""
    last_name = decode_cursor(request.cursor, str) if request.cursor else ""
    remaining = sorted((item for item in items if get_name(item) > last_name), key=get_name)
    return build_page(remaining, request, get_name)


def build_page[T](
    items: Sequence[T], request: PageRequest, get_sort_key: Callable[[T], object]
) -> Page[T]:
    """Build a page from the `items` after the cursor. Any beyond the limit mean a next page."""
    page_items = list(items[: request.limit])
    has_more = len(items) > request.limit
    next_cursor = encode_cursor(get_sort_key(page_items[-1])) if has_more else None
    return Page.model_construct(items=page_items, next_cursor=next_cursor)


def encode_cursor(sort_key: object) -> str:
    """Encode a sort key as an opaque, URL-safe cursor."""
    return base64.urlsafe_b64encode(to_json(sort_key)).decode().rstrip("=")


def decode_cursor[K](cursor: str, key_type: type[K]) -> K:
    """Decode a cursor to a sort key of `key_type`, or raise `InvalidRequest`."""
    try:
        return TypeAdapter(key_type).validate_json(base64.urlsafe_b64decode(cursor + "=="))
    except ValueError:
        raise InvalidRequest.for_field("cursor", "is not a `next_cursor` of this list") from None


def _build_cursor_condition(
    cursor: str, columns: Sequence[sa.ColumnElement[Any]], descending: bool
) -> sa.ColumnElement[bool]:
    """Build the condition that a row's sort key, `columns`, comes after `cursor`."""
    python_types = (column.type.python_type for column in columns)
    key_types = tuple(_BIGINT if key_type is int else key_type for key_type in python_types)
    if len(columns) == 1:
        sort_key, last_key = columns[0], decode_cursor(cursor, key_types[0])
    else:
        sort_key, last_key = sa.tuple_(*columns), decode_cursor(cursor, tuple[key_types])
    return sort_key < last_key if descending else sort_key > last_key
