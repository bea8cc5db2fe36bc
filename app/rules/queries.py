"""Reads and deletes rules."""

from dataclasses import dataclass
from datetime import datetime
from typing import Self

import sqlalchemy as sa

from app.base.errors import NotFound
from app.budgets.queries import Budget, delete_budget
from app.db.pagination import Page, PageRequest, fetch_page
from app.db.pool import Connection, Row
from app.rules.schemas import RuleBudget, RuleDefinition
from app.rules.tables import rules


@dataclass(frozen=True, slots=True, kw_only=True)
class Rule:
    """A tenant's rule."""

    key: int
    tenant: str
    name: str
    definition: RuleDefinition
    since: datetime
    is_paused: bool

    @classmethod
    def from_row(cls, row: Row) -> Self:
        """Build a rule from a row of `rules`."""
        return cls(
            key=row["key"],
            tenant=row["tenant"],
            name=row["name"],
            definition=RuleDefinition.model_validate(row["definition"]),
            since=row["since"],
            is_paused=row["paused"],
        )

    @property
    def is_on_threads(self) -> bool:
        """Whether the rule judges whole threads, and not single turns."""
        return self.definition.on == "thread"

    @property
    def budget(self) -> Budget:
        """The rule's budget, which records spending even if the rule has no limits."""
        limits = self.definition.budget or RuleBudget()
        return Budget(self.tenant, f"rule:{self.key}", **vars(limits))


async def find_rule(conn: Connection, tenant: str, name: str) -> Rule | None:
    """Return a tenant's rule, or `None` if it has no rule of that name."""
    row = await conn.fetchrow("SELECT * FROM rules WHERE tenant = $1 AND name = $2", tenant, name)
    return None if row is None else Rule.from_row(row)


async def get_rule(conn: Connection, tenant: str, name: str) -> Rule:
    """Return a tenant's rule, or raise `NotFound`."""
    rule = await find_rule(conn, tenant, name)
    if rule is None:
        raise NotFound(f"There is no rule `{name}`. GET /rules lists them.")
    return rule


async def fetch_all_rules(conn: Connection, tenant: str) -> list[Rule]:
    """Return all of a tenant's rules, in order of name."""
    rows = await conn.fetch("SELECT * FROM rules WHERE tenant = $1 ORDER BY name", tenant)
    return [Rule.from_row(row) for row in rows]


async def list_rules(conn: Connection, tenant: str, page: PageRequest) -> Page[Rule]:
    """Return a page of a tenant's rules, in order of name."""
    query = sa.select(rules).where(rules.c.tenant == tenant)
    return await fetch_page(conn, query, page, order_by=[rules.c.name], build_item=Rule.from_row)


async def delete_rule(conn: Connection, rule: Rule) -> None:
    """Delete a rule with its outcomes, its backfill and its budget. Its verdicts remain."""
    await conn.execute("DELETE FROM rules WHERE key = $1", rule.key)
    await delete_budget(conn, rule.tenant, rule.budget.scope)
