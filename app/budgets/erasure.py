"""The erasure policy of budgets, which hold only counters."""

from app.budgets.tables import budgets
from app.db.lifecycles import Lifecycle, TablePolicy

TABLE_POLICIES = [TablePolicy(budgets, Lifecycle.TENANT)]
