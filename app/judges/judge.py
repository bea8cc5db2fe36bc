"""One immutable version of a judge: its definition, with copies of everything that it names."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from pydantic_core import to_json

from app.catalog.feedback_types import FeedbackType
from app.inputs.definitions import Input
from app.judges.definitions import Definition, RemoteJudgeRequest
from app.judges.schemas import JudgeDetails, JudgeKind, JudgePins


@dataclass(frozen=True, eq=False)
class Judge:
    """One version of a tenant's judge. A `fallback` judge, or chain, has judges as members."""

    tenant: str
    name: str
    definition: Definition
    feedback_type: FeedbackType
    input: Input | None
    """`None` for a judge that reads a dataset's inputs unchanged."""
    pins: JudgePins = field(default_factory=JudgePins)
    members: tuple[Judge, ...] = ()
    stored_version: str | None = None
    """Overrides the hash, so that no later release can change the version of a stored judge."""
    created_at: datetime = field(default_factory=lambda: datetime.now(UTC))

    @cached_property
    def version(self) -> str:
        """A hash of everything that affects the judge's verdicts."""
        if self.stored_version:
            return self.stored_version
        hashed_parts = [
            self.definition.model_dump(exclude_defaults=True),
            asdict(self.feedback_type),
            self.input and self.input.definition,
            self.pins.model_dump(exclude_defaults=True),
        ]
        return hashlib.sha256(to_json(hashed_parts)).hexdigest()[:12]

    @property
    def ref(self) -> str:
        """The reference to this version: `name@version`."""
        return f"{self.name}@{self.version}"

    @property
    def kind(self) -> JudgeKind:
        """The kind of its definition, such as `llm`."""
        return self.definition.kind

    @property
    def leaves(self) -> list[Judge]:
        """The judges that may produce its verdict, in order: itself, unless it is a chain."""
        return [leaf for member in self.members for leaf in member.leaves] or [self]

    @property
    def depth(self) -> int:
        """The number of nested levels of chains, which is 0 for a judge that is not a chain."""
        return max((1 + member.depth for member in self.members), default=0)

    def build_trained_version(self, training_id: str, changes: Mapping[str, Any]) -> Judge:
        """Return a copy whose definition has a training's `changes`.

        It has a new version even if `changes` is empty, since `training_id` is hashed too.
        """
        definition = self.definition.model_copy(update=changes)
        pins = self.pins.model_copy(update={"training": training_id})
        return Judge(self.tenant, self.name, definition, self.feedback_type, self.input, pins)

    def build_details(self, *, is_selected: bool) -> JudgeDetails:
        """Return this version as the API shows it."""
        definition = self.definition
        return JudgeDetails(
            **definition.model_dump(exclude={"name"}),
            name=self.name,
            version=self.version,
            selected=is_selected,
            remote_name=definition.name if isinstance(definition, RemoteJudgeRequest) else None,
            pins=self.pins,
            created_at=self.created_at,
        )
