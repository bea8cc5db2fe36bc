"""Runs SQLAlchemy Core statements and SQL template strings on the pool's asyncpg connections.

In a template such as `t"SELECT body FROM {envelopes} WHERE seq > {after_seq} AND {condition}"`, a
value becomes a bound parameter, and a table, a Core expression or another template becomes SQL.

Compiling costs about 0.3 ms, so fixed statements on hot paths stay plain strings. Parameters skip
SQLAlchemy's type processors and reach asyncpg unchanged: JSON keeps its key order, and `None` in a
`json` column is SQL `NULL`.
"""

from collections.abc import Sequence
from string.templatelib import Interpolation, Template
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql.asyncpg import dialect
from sqlalchemy.sql.compiler import SQLCompiler

from app.db.pool import Connection, Row

type Statement = sa.ClauseElement | Template

_DIALECT = dialect()


def build_sql(template: Template) -> sa.TString:
    """Convert a template, and those nested in it, to a Core element.

    It adds no parentheses, and a Core subquery in it is not correlated with the template's tables.
    """
    parts = (
        Interpolation(build_sql(part.value))
        if isinstance(part, Interpolation) and isinstance(part.value, Template)
        else part
        for part in template
    )
    return sa.tstring(Template(*parts))


def build_any_condition(
    column: sa.ColumnElement[Any], values: Sequence[object]
) -> sa.ColumnElement[bool]:
    """Build `column = ANY(values)`. Unlike `IN`, its SQL is the same for any number of values."""
    return column == sa.any_(sa.bindparam(None, values))


def compile_statement(statement: Statement) -> tuple[str, list[Any]]:
    """Return the statement's SQL, with `$n` placeholders, and its parameters in that order."""
    element = build_sql(statement) if isinstance(statement, Template) else statement
    compiled = element.compile(dialect=_DIALECT, compile_kwargs={"render_postcompile": True})
    assert isinstance(compiled, SQLCompiler)
    values = compiled.params
    return compiled.string, [values[name] for name in compiled.positiontup or ()]


async def fetch_rows(conn: Connection, statement: Statement) -> list[Row]:
    """Run `statement` and return all its rows."""
    sql, parameters = compile_statement(statement)
    return await conn.fetch(sql, *parameters)


async def fetch_row(conn: Connection, statement: Statement) -> Row | None:
    """Run `statement` and return its first row, or `None` if it has no rows."""
    sql, parameters = compile_statement(statement)
    return await conn.fetchrow(sql, *parameters)


async def fetch_value(conn: Connection, statement: Statement) -> Any:
    """Run `statement` and return the first column of its first row, or `None` if it has none."""
    sql, parameters = compile_statement(statement)
    return await conn.fetchval(sql, *parameters)


async def execute_statement(conn: Connection, statement: Statement) -> int:
    """Run an `INSERT`, `UPDATE` or `DELETE`, and return the number of rows that it affected."""
    sql, parameters = compile_statement(statement)
    command_tag = await conn.execute(sql, *parameters)
    return int(command_tag.rpartition(" ")[2])
