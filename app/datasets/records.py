"""An example as JSON, and what is derived from it alone: its split and its origin."""

import re
from typing import Any, Literal, NamedTuple

from evalr.core import split_bucket
from pydantic import BaseModel

from app.base.identifiers import MAX_ID_BYTES
from app.catalog.feedback_types import FeedbackType

Split = Literal["train", "validate", "test"]
type Record = dict[str, Any]
"""An example as JSON, in the format of evalr's `Dataset.records`."""

HOLDOUT_FRACTION = 0.2
"""The fraction of conversations in `validate`, and the fraction in `test`."""


class OriginIds(NamedTuple):
    """The workspace, thread and artifact that an example names, by which an erasure finds it."""

    workspace_id: str | None
    thread_id: str | None
    artifact_id: str | None


class NoVerdict(BaseModel):
    """The verdict type of examples that nobody rated."""


def get_verdict_type(feedback_type: FeedbackType | None) -> type[BaseModel]:
    """Return the model of a dataset's verdicts, which is `NoVerdict` without a feedback type."""
    return feedback_type.model if feedback_type else NoVerdict


def compute_split(record: Record) -> Split:
    """Return an example's split, which is the same in every dataset, version and import.

    It hashes the conversation. evalr hashes the example's id, which would put one thread's
    examples in several splits.
    """
    bucket = split_bucket(get_conversation_key(record))
    if bucket < HOLDOUT_FRACTION:
        return "test"
    return "validate" if bucket < 2 * HOLDOUT_FRACTION else "train"


def get_conversation_key(record: Record) -> str:
    """Return the key that correlated examples share: their thread or artifact, or else their id."""
    metadata = record["metadata"]
    group_id = (
        metadata.get("thread_id") or metadata.get("artifact_id") or record["input"].get("thread_id")
    )
    if group_id:
        return f"{metadata.get('workspace_id', '')}/{group_id}"
    # Rows that are imported without ids and have equal inputs get the ids HASH, HASH#2 and so on.
    return re.sub(r"^([0-9a-f]{16})#\d+$", r"\1", record["id"])


def get_origin_ids(record: Record) -> OriginIds:
    """Return the ids of an example's origin. An imported value that is no valid id is `None`."""
    metadata = record["metadata"]
    return OriginIds(
        workspace_id=_get_valid_id(metadata, "workspace_id"),
        thread_id=(
            _get_valid_id(metadata, "thread_id") or _get_valid_id(record["input"], "thread_id")
        ),
        artifact_id=_get_valid_id(metadata, "artifact_id"),
    )


def _get_valid_id(fields: dict[str, Any], name: str) -> str | None:
    """Return `fields[name]` if it is a string of 1 to `MAX_ID_BYTES` bytes, or else `None`."""
    value = fields.get(name)
    return value if isinstance(value, str) and 0 < len(value.encode()) <= MAX_ID_BYTES else None
