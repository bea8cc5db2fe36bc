"""The responses of the `/jobs` routes."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from app.base.errors import FieldError
from app.db.pagination import Page

JobStatus = Literal["queued", "running", "succeeded", "failed", "cancelled"]


class JobProgress(BaseModel):
    """How many units of work a job has done."""

    done: int
    total: int | None = Field(description="`null` until it is known")


class JobError(BaseModel):
    """Why a job failed."""

    code: str
    detail: str = Field(description="The cause, and what to do")
    errors: list[FieldError] = []


class Job(BaseModel):
    """A background operation, which resumes after a restart."""

    id: str
    kind: str
    status: JobStatus
    progress: JobProgress
    resource: str | None = Field(description="The path of the resource that it creates")
    result: dict[str, Any] | None
    error: JobError | None
    created_at: datetime
    started_at: datetime | None
    ended_at: datetime | None


class JobPage(Page[Job]):
    """One page of jobs."""
