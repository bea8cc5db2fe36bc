"""Conventions of all routes: parameter and body parsing, error responses and pagination."""

import asyncio
import gzip
import json
from datetime import timedelta

import pytest

from app.base.times import parse_duration
from tests.harness.api import assert_problem

KEY_REQUEST = {"scopes": ["read"]}


@pytest.mark.parametrize(
    ("value", "expected_seconds"),
    [
        ("PT1H", 3600),
        ("p1d", 86_400),
        ("90m", 5400),
        ("7d", 604_800),
        ("3600", 3600),
        (1.5, 1.5),
        ("1h30m", 5400),
        (" 2 Hours ", 7200),
        ("250ms", 0.25),
        ("0", 0),
    ],
)
def test_parse_duration_accepts_iso_8601_units_and_seconds(value, expected_seconds):
    assert parse_duration(value) == timedelta(seconds=expected_seconds)


@pytest.mark.parametrize(
    "value", ["", "soon", "-5", "1h30", "1,5h", "3mo", "9" * 30, "99999d", True]
)
def test_parse_duration_rejects_invalid_values(value):
    with pytest.raises(ValueError, match="must be"):
        parse_duration(value)


@pytest.mark.parametrize(
    ("query", "expected_detail"),
    [
        ("windw=1h", "did you mean `window`?"),
        ("since=2026", "since: must be a time"),
        ("since=2026-01-01T10:00:00", "time zone"),
        ("threshold=nan", "threshold"),
        ("tz=Mars/Olympus", "IANA"),
        ("tz=../../etc", "IANA"),
        ("workspace=a%00", "NUL"),
        ("since=2026-02-01&until=2026-01-01", "until: is before"),
    ],
)
async def test_invalid_query_parameter_is_named_in_the_error(api, query, expected_detail):
    assert expected_detail in assert_problem(await api.get(f"/measures?{query}"), 422, "invalid")


async def test_timestamp_parameter_accepts_an_unescaped_plus_sign(api):
    measures = await api.get_json("/measures?now=2026-01-01T10:00:00+02:00")
    assert measures["as_of"] == "2026-01-01T10:00:00+02:00"


@pytest.mark.parametrize(
    ("body", "expected_detail"),
    [
        (json.dumps(KEY_REQUEST | {"nmae": "x"}), "nmae"),
        ('{"scopes": ["read"], "name": NaN}', "name: must be a finite number"),
        ('{"scopes": ["read"], "name": "\\u0000"}', "name: has a NUL"),
        ('{"scopes": ["read"], "name": "\\udc00"}', "name: has half of a surrogate"),
        ('{"scopes": [1e999]}', "scopes[0]: must be a finite number"),
        ("{scopes}", "not valid JSON"),
        ("[" * 100_000, "nested more than 200"),
        (b'{"name": "\xff"}', "not valid JSON in UTF-8"),
        (gzip.compress(b"{}")[:-5], "damaged gzip"),
        ("", "body"),
    ],
    ids=range(10),
)
async def test_invalid_body_returns_422_with_the_cause(api, body, expected_detail):
    assert expected_detail in assert_problem(await api.post("/keys", content=body), 422, "invalid")


async def test_json_body_is_parsed_with_the_default_content_type_of_curl(api):
    headers = {"content-type": "application/x-www-form-urlencoded"}
    assert (
        await api.post("/keys", content=json.dumps(KEY_REQUEST), headers=headers)
    ).status_code == 201


async def test_oversized_body_returns_413_whether_chunked_or_compressed(api):
    async def generate_chunks():
        for _ in range(9):
            yield b" " * 2**20

    for body in (generate_chunks(), gzip.compress(b" " * 2**27, 1)):
        assert "8 MB" in assert_problem(await api.post("/keys", content=body), 413, "too_large")


async def test_request_without_a_key_returns_401_before_its_body_is_read(server):
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    writer.write(b"POST /webhooks/turn-ended HTTP/1.1\r\nHost: x\r\nContent-Length: 9999\r\n\r\n")
    assert b" 401 " in await asyncio.wait_for(reader.readline(), 60)
    writer.close()


async def test_routing_and_pagination_errors_are_problem_documents(api):
    assert_problem(await api.get("/nowhere"), 404, "not_found")
    assert_problem(await api.get("/jobs/"), 404, "not_found")
    assert_problem(await api.patch("/keys"), 405, "method_not_allowed")
    assert "cursor" in assert_problem(await api.get("/keys?cursor=é"), 422)
    assert "limit" in assert_problem(await api.get("/keys?limit=1001"), 422)


async def test_pagination_returns_each_row_once_despite_concurrent_inserts(api):
    created_ids = [(await api.request_json("POST", "/keys", KEY_REQUEST))["id"] for _ in range(6)]
    listed_ids, page = [], {"next_cursor": ""}
    while page["next_cursor"] is not None:
        page = await api.get_json("/keys", limit=3, cursor=page["next_cursor"])
        listed_ids += [key["id"] for key in page["items"]]
        await api.request_json("POST", "/keys", KEY_REQUEST)
    assert len(listed_ids) == len(set(listed_ids))
    assert set(created_ids) <= set(listed_ids)
