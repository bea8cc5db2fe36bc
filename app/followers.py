"""Every follower of the log."""

from app.log.indexer import INDEXER
from app.measures.projection import MEASURES_FOLLOWER
from app.rules.queue import RULE_FOLLOWER
from app.scores.scorer import SCORER
from app.verdicts.write_back import WRITE_BACK_FOLLOWER

FOLLOWERS = (INDEXER, MEASURES_FOLLOWER, WRITE_BACK_FOLLOWER, SCORER, RULE_FOLLOWER)
"""Each comes after its upstream."""
