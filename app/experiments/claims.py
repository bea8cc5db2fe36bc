"""Leases an experiment's slots, claims items for them, and stores the items' results.

An experiment has `concurrency` slots. Each is an item in the queue, so the limit holds across
workers, and the queue passes a dead worker's slots to another. A slot that is delivered again
reclaims the items that it had. Only its latest lease can claim items or store results.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json, to_json

from app.base.identifiers import generate_id
from app.datasets.records import Record, get_conversation_key
from app.db.pool import Connection
from app.experiments.judges import PinnedJudge
from app.experiments.outcomes import TurnOutcome
from app.experiments.queries import Experiment
from app.experiments.schemas import ItemError, ItemVerdict
from app.inputs.context import Context
from app.jobs.tables import jobs
from evalr_connector.protocol import ReplayStatus
from evalr_connector.serialization import sanitize_json


@dataclass(frozen=True)
class SlotLease:
    """One delivery's right to work in a slot. A later lease of the slot invalidates `token`."""

    experiment: Experiment
    slot_number: int
    token: str


@dataclass
class ClaimedItem:
    """An item that a slot is working on, with its results that are not stored yet."""

    position: int
    record: Record | None
    """Its example, or `None` if that has been deleted."""
    status: ReplayStatus | None
    """`None` until its turn has run."""
    context: Context | None
    stored_judge_references: list[str]
    """The judges that had a stored verdict or error when the item was claimed."""
    unsaved_outcome: TurnOutcome | None = None
    unsaved_verdicts: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Rows for `experiment_verdicts`, by judge reference."""

    @property
    def has_unsaved_results(self) -> bool:
        """Whether it has a turn's outcome or a judge's result that is not stored yet."""
        return bool(self.unsaved_outcome or self.unsaved_verdicts)

    def set_outcome(self, outcome: TurnOutcome) -> None:
        """Record how the item's turn ended, for the judges and for the next save."""
        self.unsaved_outcome = outcome
        self.status = outcome.status
        self.context = outcome.context

    def is_awaiting_judge(self, judge: PinnedJudge) -> bool:
        """Return whether the item has an output that `judge` has yet to evaluate."""
        return (
            self.status in ("completed", "paused")
            and judge.reference not in self.stored_judge_references
            and judge.reference not in self.unsaved_verdicts
        )

    def add_judge_result(self, judge: PinnedJudge, result: ItemVerdict | ItemError) -> None:
        """Record a judge's verdict, with its scores, or its error, for the next save."""
        scores = None
        if isinstance(result, ItemVerdict):
            scores = [score.compute_value(result.value) for score in judge.scores]
        self.unsaved_verdicts[judge.reference] = {
            "position": self.position,
            "judge": judge.reference,
            "scores": scores,
            "outcome": result,
        }


async def create_slots(conn: Connection, experiment: Experiment, slot_count: int) -> None:
    """Create slots 1 to `slot_count`, and release the due items that earlier slots claimed."""
    await conn.execute(
        "INSERT INTO experiment_lanes (experiment, number) SELECT $1, generate_series(1, $2::int)",
        experiment.key,
        slot_count,
    )
    await conn.execute(
        "UPDATE experiment_items SET lane = NULL WHERE experiment = $1 AND due AND lane > 0",
        experiment.key,
    )


async def lease_slot(conn: Connection, experiment: Experiment, slot_number: int) -> SlotLease:
    """Take over a slot. The lease is invalid if a later job has replaced the experiment's."""
    lease = SlotLease(experiment, slot_number, token=generate_id("lease"))
    await conn.execute(
        """UPDATE experiment_lanes SET holder = $3
           WHERE experiment = $1 AND number = $2
             AND (SELECT job_id FROM experiments WHERE key = $1) = $4""",
        experiment.key,
        slot_number,
        lease.token,
        experiment.setup.job_id,
    )
    return lease


async def delete_slot(conn: Connection, lease: SlotLease) -> None:
    """Delete a slot that has no more work, unless a later lease has taken it over."""
    await conn.execute(
        "DELETE FROM experiment_lanes WHERE experiment = $1 AND number = $2 AND holder = $3",
        lease.experiment.key,
        lease.slot_number,
        lease.token,
    )


async def claim_items(
    conn: Connection, lease: SlotLease, *, after_position: int, limit: int
) -> list[ClaimedItem]:
    """Claim the next due items for a slot. There are none once the job has ended or is halted.

    The dataset version is looked up by name each time, since an erasure may replace it. The commit
    is asynchronous: a claim that Postgres loses in a crash is made again.
    """
    rows = await conn.fetch(
        f"""WITH claimed AS (
                UPDATE experiment_items SET lane = $2
                WHERE experiment = $1 AND position = ANY(ARRAY(
                    SELECT position FROM experiment_items
                    WHERE experiment = $1 AND due AND position > $4 AND coalesce(lane, $2) = $2
                      AND EXISTS (SELECT FROM experiment_lanes
                                  WHERE experiment = $1 AND number = $2 AND holder = $3)
                      AND EXISTS (SELECT FROM experiments JOIN {jobs.name} AS job ON job.id = job_id
                                  WHERE key = $1 AND halted IS NULL AND job.ended_at IS NULL)
                    ORDER BY position LIMIT $5 FOR NO KEY UPDATE SKIP LOCKED))
                RETURNING position, example_id, status, context
            ), version_key AS (
                SELECT stored.key FROM experiments JOIN dataset_versions AS stored
                  ON (stored.tenant, stored.name, stored.version)
                     = (experiments.tenant, experiments.dataset, experiments.dataset_version)
                WHERE experiments.key = $1
            )
            SELECT position, status, context,
                   (SELECT (SELECT record FROM examples WHERE digest = member.digest)
                    FROM dataset_members AS member
                    WHERE version = (TABLE version_key) AND example_id = claimed.example_id
                   ) AS record,
                   ARRAY(SELECT judge FROM experiment_verdicts
                         WHERE experiment = $1 AND position = claimed.position) AS judge_references
            FROM claimed, set_config('synchronous_commit', 'off', true) ORDER BY position""",
        lease.experiment.key,
        lease.slot_number,
        lease.token,
        after_position,
        limit,
    )
    return [
        ClaimedItem(
            position=row["position"],
            record=row["record"],
            status=row["status"],
            context=row["context"] and Context.model_validate(row["context"]),
            stored_judge_references=row["judge_references"],
        )
        for row in rows
    ]


async def save_results(
    conn: Connection, lease: SlotLease, items: Sequence[ClaimedItem], *, is_final: bool
) -> None:
    """Store the unsaved results of `items` in one statement. With `is_final`, the items end.

    Nothing is stored for an item that has been erased, or under an invalid lease.
    """
    is_replayed = lease.experiment.is_replayed
    await conn.execute(
        """WITH saved AS (
               UPDATE experiment_items AS item
               SET due = NOT $4, ended = item.ended OR $4,
                   status = coalesce(new.status, item.status),
                   conversation = coalesce(new.conversation, item.conversation),
                   output = coalesce(new.output, item.output),
                   context = coalesce(new.context, item.context),
                   error = coalesce(new.error, item.error),
                   latency = coalesce(new.latency, item.latency),
                   input_tokens = coalesce(new.input_tokens, item.input_tokens),
                   output_tokens = coalesce(new.output_tokens, item.output_tokens),
                   cost = coalesce(new.cost, item.cost)
               FROM json_populate_recordset(NULL::experiment_items, $5) AS new
               WHERE item.experiment = $1 AND item.position = new.position AND item.due
                 AND item.position = ANY($7)
                 AND EXISTS (SELECT FROM experiment_lanes
                             WHERE experiment = $1 AND number = $2 AND holder = $3)
               RETURNING item.position
           )
           INSERT INTO experiment_verdicts (experiment, position, judge, scores, outcome)
           SELECT $1, position, judge, scores, outcome
           FROM json_populate_recordset(NULL::experiment_verdicts, $6) JOIN saved USING (position)
           ON CONFLICT DO NOTHING""",
        lease.experiment.key,
        lease.slot_number,
        lease.token,
        is_final,
        _encode_rows([_build_item_update(item, is_replayed=is_replayed) for item in items]),
        _encode_rows([row for item in items for row in item.unsaved_verdicts.values()]),
        [item.position for item in items],
    )
    for item in items:
        item.unsaved_outcome, item.unsaved_verdicts = None, {}


def _build_item_update(item: ClaimedItem, *, is_replayed: bool) -> dict[str, Any]:
    """Return the item's new column values. A recorded turn's context stays in its example."""
    outcome = item.unsaved_outcome
    if outcome is None:
        return {"position": item.position}
    return {
        "position": item.position,
        "status": outcome.status,
        "conversation": item.record and get_conversation_key(item.record),
        "output": outcome.output,
        "context": outcome.context if is_replayed else None,
        "error": outcome.error,
        **dict(outcome.usage),
    }


def _encode_rows(rows: list[dict[str, Any]]) -> bytes:
    """Serialize rows without NULs, which an endpoint may send and Postgres cannot unpack."""
    encoded = to_json(rows, inf_nan_mode="null")
    return to_json(sanitize_json(from_json(encoded))) if b"\\u0000" in encoded else encoded
