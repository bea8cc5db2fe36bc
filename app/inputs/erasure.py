"""The erasure policy of input definitions, which hold no conversation text."""

from app.db.lifecycles import Lifecycle, TablePolicy
from app.inputs.tables import inputs

TABLE_POLICIES = [
    TablePolicy(inputs, Lifecycle.TENANT),
]
