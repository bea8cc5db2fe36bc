"""Every feature's erasure policy. A test fails until a new table or job kind has one."""

from app.auth import erasure as auth
from app.budgets import erasure as budgets
from app.catalog import erasure as catalog
from app.datasets import erasure as datasets
from app.db.lifecycles import Lifecycle, TablePolicy
from app.experiments import erasure as experiments
from app.inputs import erasure as inputs
from app.jobs import erasure as jobs
from app.jobs.erasure import JobPolicy
from app.judges import erasure as judges
from app.labels import erasure as labels
from app.log import erasure as log
from app.log.tables import turns
from app.measures import erasure as measures
from app.privacy.tables import erasures
from app.rules import erasure as rules
from app.scores import erasure as scores
from app.verdicts import erasure as verdicts

TABLE_POLICIES = (
    *rules.TABLE_POLICIES,
    *measures.TABLE_POLICIES,
    *scores.TABLE_POLICIES,
    *verdicts.TABLE_POLICIES,
    *log.TABLE_POLICIES,
    *datasets.TABLE_POLICIES,
    *experiments.TABLE_POLICIES,
    *judges.TABLE_POLICIES,
    *labels.TABLE_POLICIES,
    *inputs.TABLE_POLICIES,
    *catalog.TABLE_POLICIES,
    *jobs.TABLE_POLICIES,
    *auth.TABLE_POLICIES,
    *budgets.TABLE_POLICIES,
    TablePolicy(erasures, Lifecycle.TOMBSTONE),
)
"""In the order of deletion. Rules come first: an evaluation with no outcome row stores nothing."""

JOB_POLICIES = (
    *datasets.JOB_POLICIES,
    *rules.JOB_POLICIES,
    *experiments.JOB_POLICIES,
    *judges.JOB_POLICIES,
    *scores.JOB_POLICIES,
    JobPolicy("erasure", quotes="nothing"),
    JobPolicy("reset", quotes="nothing"),
)
LOG_READER_POLICIES = tuple(policy for policy in JOB_POLICIES if policy.quotes == "log")

RUN_POLICIES = (experiments.EXPERIMENT_POLICY, judges.MEASUREMENT_POLICY, judges.TRAINING_POLICY)


def list_table_policies(*lifecycles: Lifecycle) -> list[TablePolicy]:
    """Return the policies that have one of `lifecycles`, grouped in that order."""
    return [
        policy
        for lifecycle in lifecycles
        for policy in TABLE_POLICIES
        if policy.lifecycle is lifecycle
    ]


def list_clearing_order() -> list[TablePolicy]:
    """Return the recorded and derived tables, in an order that is safe across transactions.

    Turns go first, or a backfill would enqueue them again. Verdicts go before their scores, or
    they would be scored again.
    """
    policies = list_table_policies(Lifecycle.RECORDED, Lifecycle.DERIVED)
    return sorted(policies, key=lambda policy: policy.table is not turns)
