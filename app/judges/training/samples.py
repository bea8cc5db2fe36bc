"""Samples a training's examples: as many from each split as its `max_calls` allows."""

from collections.abc import Mapping
from dataclasses import dataclass
from heapq import nsmallest
from typing import Any

from evalr.core import Dataset, Example, split_bucket
from pydantic import ValidationError

from app.base.errors import InvalidRequest
from app.datasets.queries import DatasetVersion, StoredExample, iterate_example_pages
from app.datasets.records import Split
from app.judges.agreement.reports import parse_feedback_value
from app.judges.examples import parse_example_input
from app.judges.judge import Judge
from app.service import Service

EXAMPLES_PER_CALL: dict[str, dict[Split, float]] = {
    # GEPA reads `train` in small batches, and evaluates all of `validate` for each candidate.
    "llm": {"train": 0.5, "validate": 1 / 12, "test": 1 / 6},
    # Each example takes one call, or two if it is in `test`. The remaining calls are for retries.
    "decision": {"train": 0.5, "validate": 0.05, "test": 0.2},
}
"""By kind of judge, the largest size of each split's sample, as a fraction of `max_calls`."""


@dataclass(frozen=True)
class TrainingSample:
    """The examples of a dataset on which a judge is trained, validated and tested."""

    judge: Judge
    dataset: DatasetVersion
    examples: Mapping[Split, list[StoredExample]]

    def build_evalr_dataset(self, split: Split) -> Dataset[Any, Any]:
        """Return the examples of `split` as an evalr `Dataset`."""
        examples = (
            _convert_example(self.judge, self.dataset, example) for example in self.examples[split]
        )
        return Dataset(
            self.dataset.name,
            filter(None, examples),
            input_type=(self.judge.input or self.dataset.input).model,
            verdict_type=self.judge.feedback_type.model,
        )


async def sample_examples(
    service: Service, judge: Judge, dataset: DatasetVersion, max_calls: int
) -> TrainingSample:
    """Sample the dataset's valid, labelled examples deterministically, by a hash of their ids.

    Raises:
        InvalidRequest: A split has no such example.
    """
    limits: dict[Split, int] = {
        split: max(1, int(max_calls * fraction))
        for split, fraction in EXAMPLES_PER_CALL[judge.kind].items()
    }
    sampled: dict[Split, list[StoredExample]] = {split: [] for split in limits}
    async for examples in iterate_example_pages(service, dataset):
        for example in examples:
            if _convert_example(judge, dataset, example):
                sampled[example.split].append(example)
        for split, limit in limits.items():
            if len(sampled[split]) > limit:
                sampled[split] = nsmallest(limit, sampled[split], key=_hash_example_id)
    require_every_split({split: len(examples) for split, examples in sampled.items()})
    return TrainingSample(judge, dataset, sampled)


def require_every_split[S: str](counts: Mapping[S, int]) -> None:
    """Raise `InvalidRequest` if the count of examples in any split is zero."""
    if not all(counts.values()):
        summary = ", ".join(f"{count} in `{split}`" for split, count in counts.items())
        raise InvalidRequest.for_field(
            "dataset",
            f"needs labelled examples in each split, and has {summary}. Splits go by thread, so "
            "add more threads; until then, measure the judge on all of them",
        )


def _convert_example(
    judge: Judge, dataset: DatasetVersion, example: StoredExample
) -> Example[Any, Any] | None:
    """Return the example as evalr's `Example`, or `None` if its input or its label is invalid."""
    label = parse_feedback_value(judge.feedback_type.model, example.record["verdict"])
    if label is None:
        return None
    try:
        input = parse_example_input(judge, dataset, example)
    except ValidationError:
        return None
    return Example[Any, Any](id=example.id, input=input, verdict=label)


def _hash_example_id(example: StoredExample) -> float:
    """Return a hash of the example's id from 0 to 1, which orders the examples for sampling."""
    return split_bucket(example.id, "training")
