"""The erasure policy of registered types, which hold no conversation text."""

from app.catalog.tables import artifact_types, feedback_types
from app.db.lifecycles import Lifecycle, TablePolicy

TABLE_POLICIES = [
    TablePolicy(feedback_types, Lifecycle.TENANT),
    TablePolicy(artifact_types, Lifecycle.TENANT),
]
