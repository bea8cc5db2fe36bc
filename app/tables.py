"""Every module that declares tables. Importing this one completes `app.db.tables.metadata`."""

from app.auth import tables as auth
from app.budgets import tables as budgets
from app.catalog import tables as catalog
from app.datasets import tables as datasets
from app.experiments import tables as experiments
from app.inputs import tables as inputs
from app.jobs import tables as jobs
from app.judges import tables as judges
from app.labels import tables as labels
from app.log import tables as log
from app.measures import tables as measures
from app.privacy import tables as privacy
from app.rules import tables as rules
from app.scores import tables as scores
from app.status import tables as status
from app.verdicts import tables as verdicts

TABLE_MODULES = (
    auth,
    budgets,
    catalog,
    datasets,
    privacy,
    experiments,
    inputs,
    jobs,
    judges,
    labels,
    log,
    measures,
    rules,
    scores,
    status,
    verdicts,
)
