"""Rules of docs/architecture.md that import-linter cannot check, since they concern SQL text."""

import ast
import re
import tomllib
from pathlib import Path

import sqlalchemy as sa

from app.tables import TABLE_MODULES

ROOT = Path(__file__).parents[2]
TABLE_OWNERS = {
    table.name: module.__name__.split(".")[1]
    for module in TABLE_MODULES
    for table in vars(module).values()
    if isinstance(table, sa.Table)
}
TABLE_REFERENCE = re.compile(
    r"\b(DELETE FROM|INSERT INTO|(?<!KEY )(?<!FOR )UPDATE|FROM|JOIN)\s+(\w+)"
)


def read_layer_ranks():
    """Return each package's index in the import layers, where 0 is the top."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    layers = project["tool"]["importlinter"]["contracts"][0]["layers"]
    return {name: rank for rank, layer in enumerate(layers) for name in re.findall(r"\w+", layer)}


def list_table_references():
    """Yield the module, its package, the SQL keyword and the table of each reference in `app`."""
    for path in (ROOT / "app").rglob("*.py"):
        module = path.relative_to(ROOT / "app")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                for keyword, table in TABLE_REFERENCE.findall(node.value):
                    if table in TABLE_OWNERS:
                        yield str(module), module.parts[0].removesuffix(".py"), keyword, table


def test_no_query_reads_a_table_of_a_higher_or_sibling_package():
    ranks, references = read_layer_ranks(), list(list_table_references())
    assert len(references) > 100
    assert {
        (module, table)
        for module, package, _, table in references
        if package != TABLE_OWNERS[table] and ranks[package] >= ranks[TABLE_OWNERS[table]]
    } == set()


def test_only_the_owning_package_writes_a_table():
    assert {
        (module, table)
        for module, package, keyword, table in list_table_references()
        if keyword not in ("FROM", "JOIN") and package != TABLE_OWNERS[table]
    } == set()


def test_advisory_locks_are_taken_in_one_module():
    paths = (ROOT / "app").rglob("*.py")
    assert [path.name for path in paths if "advisory_xact_lock" in path.read_text()] == ["locks.py"]


async def test_workspace_columns_have_no_planner_statistics(service):
    async with service.db.connection() as conn:
        rows = await conn.fetch(
            """SELECT relname, attstattarget FROM pg_attribute JOIN pg_class ON oid = attrelid
               WHERE attname = 'workspace' AND relkind = 'r'"""
        )
    assert len(rows) > 10
    assert [row["relname"] for row in rows if row["attstattarget"] != 0] == []
