"""The request and error models that the whole API shares."""

from pydantic import BaseModel, ConfigDict, Field

from app.base.errors import FieldError


class RequestBody(BaseModel):
    """The base of request bodies. It rejects unknown fields, NaN and infinity."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class ProblemDetails(BaseModel):
    """An error response, in the format of RFC 9457."""

    model_config = ConfigDict(extra="allow")

    title: str
    status: int
    code: str = Field(description="Stable, for programs to tell errors apart")
    detail: str = Field(description="The cause, and what to do")
    errors: list[FieldError] | None = None
    head_seq: int | None = Field(
        None, description="With `gap` and `diverged`: the last `seq` that is stored"
    )
    successor: str | None = Field(
        None, description="With `erased`: the dataset version that has the remaining examples"
    )
