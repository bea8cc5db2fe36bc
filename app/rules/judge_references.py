"""Finds the rules that use a judge. `app.main` passes this to the route that deletes judges."""

from app.db.pool import Connection
from app.db.statements import fetch_value
from app.rules.tables import rules


async def find_rule_using_judge(
    conn: Connection, tenant: str, judge_name: str, version: str | None
) -> str | None:
    """Return the name of a rule that uses the judge, or `None` if no rule does.

    With `version`, only a rule that names exactly that version counts.
    """
    if version:
        is_match = t"judge_ref = {f'{judge_name}@{version}'}"
    else:
        is_match = t"split_part(judge_ref, '@', 1) = {judge_name}"
    return await fetch_value(
        conn,
        t"""SELECT name FROM {rules}, json_array_elements_text(definition -> 'judges') AS judge_ref
            WHERE tenant = {tenant} AND {is_match} LIMIT 1""",
    )
