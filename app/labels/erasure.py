"""The erasure policy of reviews. A label is deleted with the verdict that it is about."""

from app.db.lifecycles import Lifecycle, TablePolicy
from app.labels.tables import review_frames, review_items, reviews

TABLE_POLICIES = [
    TablePolicy(reviews, Lifecycle.TENANT),
    TablePolicy(review_frames, Lifecycle.CASCADED),
    TablePolicy(review_items, Lifecycle.CASCADED),
]
