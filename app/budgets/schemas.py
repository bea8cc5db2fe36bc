"""A budget's limits and spending, as the API accepts and reports them."""

from datetime import datetime

from pydantic import BaseModel, Field

from app.base.identifiers import MAX_BIGINT
from app.http.schemas import RequestBody


class BudgetLimits(RequestBody):
    """Limits that are never exceeded, however many workers there are."""

    max_evaluations: int | None = Field(default=None, ge=0, le=MAX_BIGINT)
    max_cost: float | None = Field(
        default=None, ge=0, description="In USD. Needs models with known prices"
    )


class Spending(BaseModel):
    """What has been charged to a budget."""

    since: datetime | None = Field(default=None, description="When the current period began")
    evaluations: int = 0
    requests: int = Field(default=0, description="Requests to models, including retries")
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = Field(default=0, description="In USD, on models with known prices")
    reserved: float = Field(
        default=0,
        description="The maximum cost of the requests in flight, and of any lost in a crash",
    )
