"""The score ids of artifactr's `FeedbackMirror`, whose UUID namespace is private."""

from uuid import UUID, uuid5

_NAMESPACE = UUID("8d0e3b5c-3f7a-4a51-9c1e-6f2b7d4a9e10")


def compute_mirror_score_id(envelope_id: str | None, score_name: str) -> UUID:
    """Return the id that `FeedbackMirror` gives to an envelope's score `score_name`."""
    return uuid5(_NAMESPACE, f"{envelope_id}/{score_name}")
