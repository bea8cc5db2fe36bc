"""Database URLs in the formats of hosting providers and other drivers."""

import pytest

from app.db.urls import normalize_database_url


@pytest.mark.parametrize(
    ("url", "expected_suffix"),
    [
        ("postgres://me:pw@db:5432/evalr", "me:pw@db:5432/evalr"),
        (" postgresql+psycopg://me@[::1]:5432,b/evalr\n", "me@[::1]:5432,b/evalr"),
        ("postgres://me:p@s/s#%25@db/evalr", "me:p%40s%2Fs%23%25@db/evalr"),
        ("postgres://db/evalr?user=me@server", "db/evalr?user=me%40server"),
        ("postgres://me@/evalr?host=/cloudsql/a:b", "me@/evalr?host=/cloudsql/a%3Ab"),
        ("postgres://db/e?sslmode=require&channel_binding=require", "db/e?sslmode=require"),
        ("postgres://db/e?ssl=true&connect_timeout=10&supa=x", "db/e?sslmode=require"),
        ("postgres://db/e?schema=evalr&connection_limit=5", "db/e?search_path=evalr"),
        ("postgres://db/e?options=-c%20work_mem%3D8MB", "db/e?options=-c%20work_mem%3D8MB"),
    ],
)
def test_url_is_normalized_idempotently(url, expected_suffix):
    assert normalize_database_url(url) == f"postgresql://{expected_suffix}"
    assert normalize_database_url(normalize_database_url(url)) == normalize_database_url(url)


def test_system_root_certificates_imply_verify_full():
    assert "sslmode=verify-full" in normalize_database_url("postgres://db/e?sslrootcert=system")


@pytest.mark.parametrize(
    "url",
    ["me:hunter2@db/e", "postgres://me:hunter2/e", "postgres://me:hunter2@db/e?pgbouncer=true"],
)
def test_error_message_omits_the_password(url):
    with pytest.raises(ValueError) as exception_info:
        normalize_database_url(url)
    assert "hunter2" not in str(exception_info.value)
