"""The routes under `/reviews`, and `/measures/corrected`."""

from typing import Annotated

from fastapi import Path, Query

from app.auth.authorization import (
    Admin,
    Reader,
    Reviewer,
    ReviewerOrReader,
    create_authenticated_router,
)
from app.db.pool import Connection
from app.http.dependencies import CurrentService, RequestedPage, Transaction
from app.judges.queries import load_judge
from app.labels import items, reviews
from app.measures.corrections import compute_corrected_scores
from app.measures.results import compute_result
from app.measures.schemas import CorrectedScores
from app.measures.selection import Selection
from app.reviews import queries, sampling
from app.reviews.exhibits import build_handout
from app.reviews.schemas import (
    MAX_SAMPLE_SIZE,
    CorrectedScoresQuery,
    Handout,
    HoldRequest,
    ItemStatus,
    LabelRequest,
    NextItemRequest,
    Review,
    ReviewCounts,
    ReviewItemPage,
    ReviewPage,
    ReviewRequest,
    SkipRequest,
)

router = create_authenticated_router("reviews")

Position = Annotated[int, Path(ge=1, le=MAX_SAMPLE_SIZE)]


@router.post("/reviews", status_code=201)
async def create_review(body: ReviewRequest, caller: Admin, service: CurrentService) -> Review:
    """Draw a uniform random sample of the threads or turns that one judge version has judged."""
    return await sampling.create_review(service, caller.tenant, body)


@router.get("/reviews")
async def list_reviews(
    caller: ReviewerOrReader,
    conn: Transaction,
    page: RequestedPage,
    judge: Annotated[str | None, Query(description="`name` or `name@version`")] = None,
) -> ReviewPage:
    """List reviews, newest first."""
    return ReviewPage.from_page(await queries.list_reviews(conn, caller.tenant, page, judge=judge))


@router.get("/reviews/{review_id}")
async def get_review(review_id: str, caller: ReviewerOrReader, conn: Transaction) -> Review:
    """Return a review, with the counts of its items."""
    review = await reviews.get_review(conn, caller.tenant, review_id)
    return await queries.describe_review(conn, review)


@router.delete("/reviews/{review_id}", status_code=204)
async def delete_review(review_id: str, caller: Admin, conn: Transaction) -> None:
    """Delete a review and its labels. Datasets that were built from them are unchanged."""
    await sampling.delete_review(conn, caller.tenant, review_id)


@router.get("/reviews/{review_id}/items")
async def list_review_items(
    review_id: str,
    caller: Reader,
    conn: Transaction,
    page: RequestedPage,
    status: ItemStatus | None = None,
) -> ReviewItemPage:
    """List a review's items with their labels and verdicts, which a `review` key cannot read."""
    review = await reviews.get_review(conn, caller.tenant, review_id)
    return ReviewItemPage.from_page(await queries.list_items(conn, review, page, status=status))


@router.post("/reviews/{review_id}/next")
async def take_review_item(
    review_id: str, caller: Reviewer, conn: Transaction, body: NextItemRequest | None = None
) -> Handout:
    """Take the next item, which nobody else gets while you hold it."""
    review = await reviews.get_review(conn, caller.tenant, review_id)
    item = await items.take_next_item(conn, review, skipped=bool(body and body.skipped))
    return await build_handout(conn, review, item)


@router.post("/reviews/{review_id}/items/{position}/hold")
async def hold_review_item(
    review_id: str, position: Position, body: HoldRequest, caller: Reviewer, conn: Transaction
) -> Handout:
    """Renew your hold on an item, even one that you have answered, and return the item."""
    review = await reviews.get_review(conn, caller.tenant, review_id)
    item = await items.renew_hold(conn, items.Hold(review, position, body.hold))
    return await build_handout(conn, review, item)


@router.put("/reviews/{review_id}/items/{position}/label")
async def label_review_item(
    review_id: str, position: Position, body: LabelRequest, caller: Reviewer, conn: Transaction
) -> ReviewCounts:
    """Label an item that you hold, or replace your label."""
    review = await reviews.get_review(conn, caller.tenant, review_id)
    label = body.validate_value(review.feedback_type)
    await items.label_item(conn, items.Hold(review, position, body.hold), label, caller.key_id)
    return await queries.count_items(conn, review)


@router.post("/reviews/{review_id}/items/{position}/skip")
async def skip_review_item(
    review_id: str, position: Position, body: SkipRequest, caller: Reviewer, conn: Transaction
) -> ReviewCounts:
    """Skip an item that you hold. Until someone labels it, intervals allow for any label."""
    review = await reviews.get_review(conn, caller.tenant, review_id)
    await items.skip_item(conn, items.Hold(review, position, body.hold), body.reason, caller.key_id)
    return await queries.count_items(conn, review)


@router.post("/reviews/{review_id}/items/{position}/release")
async def release_review_item(
    review_id: str, position: Position, body: HoldRequest, caller: Reviewer, conn: Transaction
) -> ReviewCounts:
    """Return your item to the queue now, as would happen after `hold_for`."""
    review = await reviews.get_review(conn, caller.tenant, review_id)
    await items.release_hold(conn, items.Hold(review, position, body.hold))
    return await queries.count_items(conn, review)


@router.get("/measures/corrected")
async def get_corrected_scores(
    query: Annotated[CorrectedScoresQuery, Query()], caller: Reader, service: CurrentService
) -> CorrectedScores:
    """Return the mean of each boolean or numeric field of a judge, corrected by its reviews."""

    async def compute_scores(conn: Connection, selection: Selection) -> CorrectedScores:
        judge = await load_judge(conn, caller.tenant, query.judge)
        scores = await compute_corrected_scores(
            conn, selection, judge.name, judge.version, judge.feedback_type
        )
        return CorrectedScores(judge=judge.name, version=judge.version, items=scores)

    return await compute_result(service, caller.tenant, query, compute_scores)
