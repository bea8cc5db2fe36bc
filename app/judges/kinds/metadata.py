"""Carries facts about an evaluation for which evalr's `Verdict` has no field."""

from collections.abc import Generator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class EvaluationMetadata:
    """What an evaluator reports in addition to its verdict."""

    is_truncated: bool = False
    answered_by: str | None = None
    """The `name@version` of the chain member that gave the verdict."""


_current_metadata: ContextVar[EvaluationMetadata] = ContextVar("evaluation_metadata")


@contextmanager
def collect_metadata() -> Generator[EvaluationMetadata]:
    """Yield the metadata that the evaluators called inside the block write to."""
    metadata = EvaluationMetadata()
    with _current_metadata.set(metadata):
        yield metadata


def get_current_metadata() -> EvaluationMetadata:
    """Return the metadata of the enclosing `collect_metadata`, or a throwaway outside of one."""
    return _current_metadata.get(None) or EvaluationMetadata()
