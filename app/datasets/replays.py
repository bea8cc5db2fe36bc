"""The metadata with which experiments replay a turn: the state before it, and its context."""

from typing import Any

from pydantic import BaseModel, ValidationError

from app.datasets.records import Record
from app.inputs.context import Context
from evalr_connector.protocol import ReplaySeed


def build_replay_metadata(context: Context) -> dict[str, Any]:
    """Return the `seed` and `recorded` metadata of a turn's example.

    They are hashed into the dataset's version, including the names of `Context`'s fields.
    """
    return {
        "seed": _build_seed(context),
        "recorded": context.model_dump(mode="json", exclude_none=True),
    }


def parse_replay_seed(record: Record) -> ReplaySeed | None:
    """Return the state before an example's turn, or `None` if the example cannot be replayed."""
    return _parse_metadata(record, "seed", ReplaySeed)


def parse_recorded_context(record: Record) -> Context | None:
    """Return the context that an example's turn had in production, or `None` if it has none."""
    return _parse_metadata(record, "recorded", Context)


def _build_seed(context: Context) -> dict[str, Any] | None:
    """Return a turn's seed, or `None` if no message started it or an artifact's data is unknown.

    Archived artifacts are omitted, since a replay would recreate them as active ones.
    """
    artifacts = [artifact for artifact in context.artifacts_before if not artifact.archived]
    if not context.request_seqs or any(artifact.data is None for artifact in artifacts):
        return None
    return {
        "prompt": context.request,
        "messages": [{"role": turn.role, "text": turn.text} for turn in context.earlier_messages],
        "artifacts": [
            {"id": artifact.id, "kind": artifact.kind, "data": artifact.data}
            for artifact in artifacts
        ],
        "title": context.thread.title if context.thread else "",
        "mode": context.mode_before,
    }


def _parse_metadata[T: BaseModel](record: Record, name: str, model: type[T]) -> T | None:
    """Return the metadata entry `name` as a `model`, or `None`: an import may have any value."""
    try:
        return model.model_validate(record["metadata"].get(name))
    except ValidationError:
        return None
