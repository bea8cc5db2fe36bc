"""What is stored about an erasure or a reset while it runs."""

from typing import Literal

from pydantic import BaseModel


class ErasureParams(BaseModel):
    """The parameters of an erasure's or a reset's job."""

    kind: Literal["thread", "workspace", "reset"]
    workspace: int
    thread_id: str | None = None


class ErasureProgress(BaseModel):
    """What an erasure has removed so far. It commits with each step, so it survives a crash."""

    envelopes: int = 0
    artifacts: int = 0
    shared_artifacts: int = 0
    examples: int = 0
    versions: set[tuple[str, str, int]] = set()
    """The name, the version and the key of each dataset version that lost examples."""
    experiments: set[str] = set()
    trained_judges: set[str] = set()
