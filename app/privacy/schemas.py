"""The result of an erasure."""

from pydantic import BaseModel, Field

EXTERNAL_COPIES_NOTICE = (
    "Copies in Langfuse (scores, datasets, runs and traces), exported files, telemetry and backups "
    "are not erased: delete them where they are stored. The application's own log is unchanged."
)


class ChangedDataset(BaseModel):
    """A dataset version that lost examples."""

    name: str
    version: str = Field(description="Requests for it now return 410")
    successor: str | None = Field(
        description="The version with the remaining examples; `null` if it was deleted"
    )


class ErasureResult(BaseModel):
    """The `result` of an erasure's job."""

    workspace_id: str
    thread_id: str | None
    envelopes: int = Field(description="How many were erased")
    artifacts: int = Field(description="How many were erased")
    shared_artifacts: int = Field(description="How many remain, since other threads use them")
    examples: int
    datasets: list[ChangedDataset]
    experiments: list[str] = Field(description="The ids of the experiments that lost items")
    trained_judges: list[str] = Field(
        description="Each `name@version` whose instructions were trained on it, and may quote it"
    )
    note: str = EXTERNAL_COPIES_NOTICE
