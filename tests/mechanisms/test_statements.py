"""Core statements, SQL templates and pagination on the asyncpg pool."""

import random
from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sa

from app.base.errors import InvalidRequest
from app.db.pagination import PageRequest, encode_cursor, fetch_page, paginate_by_name
from app.db.statements import execute_statement, fetch_rows, fetch_value
from app.db.tables import Id, Time

items = sa.table(
    "items", sa.column("name", Id), sa.column("created_at", Time), sa.column("body", sa.JSON)
)
START = datetime(2026, 1, 1, tzinfo=UTC)


@pytest.fixture
async def conn(service):
    async with service.db.transaction() as conn:
        await conn.execute(
            """CREATE TEMP TABLE items (name text COLLATE "C", created_at timestamptz, body json)
               ON COMMIT DROP"""
        )
        yield conn


async def test_json_keeps_its_key_order_and_none_is_sql_null(conn):
    body = {"zebra": 1, "a": {"y": None, "b": 2**63}, "text": "é\n"}
    rows = [{"name": "ordered", "body": body}, {"name": "empty", "body": None}]
    assert await execute_statement(conn, sa.insert(items).values(rows)) == 2

    stored = await fetch_value(conn, sa.select(items.c.body).where(items.c.name == "ordered"))

    assert repr(stored) == repr(body)
    assert await fetch_value(conn, sa.select(items.c.name).where(items.c.body.is_(None))) == "empty"


@pytest.mark.parametrize("text", ["'; DROP TABLE items; --", "$1", "%(name)s", "%s", ":name", "{}"])
async def test_template_values_are_parameters_at_any_depth(conn, text):
    await execute_statement(conn, sa.insert(items).values(name=text))
    condition = t"{items.c.name == text} AND {t'name = ANY({[text]})'}"

    rows = await fetch_rows(conn, t"SELECT name, 7 % 4, {text} FROM {items} WHERE {condition}")

    assert [tuple(row) for row in rows] == [(text, 3, text)]


@pytest.mark.parametrize("seed", range(12))
async def test_pages_concatenate_to_the_sorted_rows(conn, seed):
    rng = random.Random(seed)
    keys = {
        (START + timedelta(microseconds=rng.randrange(5)), f"{rng.choice('aZé~ ')}{index}")
        for index in range(rng.choice([0, 1, 12, 30]))
    }
    await conn.executemany("INSERT INTO items (created_at, name) VALUES ($1, $2)", keys)
    descending, is_template, has_two_keys = seed % 2, seed % 3 == 0, seed % 4 < 2
    columns = [sa.column("created_at", Time), sa.column("name", Id)][0 if has_two_keys else 1 :]
    query = t"SELECT * FROM {items}" if is_template else sa.select(items)
    request, actual = PageRequest(rng.choice([1, 4, 12])), []

    while True:
        page = await fetch_page(
            conn,
            query,
            request,
            order_by=columns,
            build_item=lambda row: (row["created_at"], row["name"]),
            descending=descending,
        )
        assert page.items or not keys
        actual += page.items
        if page.next_cursor is None:
            break
        request = PageRequest(request.limit, page.next_cursor)

    expected = sorted(keys, key=lambda key: key if has_two_keys else key[1], reverse=descending)
    assert actual == expected


@pytest.mark.parametrize("cursor", ["!", "é", encode_cursor("name"), encode_cursor([1, 2, 3])])
async def test_cursor_of_another_list_is_rejected(conn, cursor):
    order_by = [items.c.created_at, items.c.name]
    with pytest.raises(InvalidRequest, match="cursor: is not a `next_cursor`"):
        await fetch_page(
            conn, sa.select(items), PageRequest(1, cursor), order_by=order_by, build_item=dict
        )


def test_in_memory_pages_follow_the_order_of_names():
    first = paginate_by_name("cab", PageRequest(2), str)
    second = paginate_by_name("cab", PageRequest(2, first.next_cursor), str)
    assert (first.items, second.items, second.next_cursor) == (["a", "b"], ["c"], None)
