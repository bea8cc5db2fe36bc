"""The responses of the status routes."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field


class Health(BaseModel):
    """The process is up."""

    status: Literal["ok"] = "ok"


class WorkerStatus(BaseModel):
    """A worker and its latest heartbeat."""

    id: str
    started_at: datetime
    heartbeat_age: float = Field(description="Seconds since its last heartbeat")
    alive: bool


class Readiness(Health):
    """The API is ready. Without a live worker it stores logs, but nothing is derived from them."""

    database: Literal["ok"] = "ok"
    migration: str = Field(description="The database's schema, which is this release's")
    workers: list[WorkerStatus] = Field(
        description="The running workers, and any that died in the last hour"
    )
    oldest_queued_age: float | None = Field(
        description="Seconds for which the oldest queued item has been due"
    )


class FollowerLag(BaseModel):
    """How far one follower is behind the logs."""

    name: str
    envelopes: int = Field(description="How many log positions it has yet to process")
    workspaces: int = Field(description="The number of workspaces in which it lags")


class QueuedJob(BaseModel):
    """A job that no worker has started."""

    id: str
    kind: str
    created_at: datetime


class ServiceStatus(Readiness):
    """The readiness, with one tenant's backlog."""

    oldest_queued_job: QueuedJob | None = Field(description="Among your tenant's jobs")
    followers: list[FollowerLag] = Field(description="Over your tenant's workspaces")
