"""The routes under `/measures`."""

from functools import partial
from typing import Annotated

from fastapi import Query, Response

from app.auth.authorization import Reader, create_authenticated_router
from app.http.dependencies import CurrentService
from app.measures.aggregates import compute_breakdown, compute_series, compute_total
from app.measures.export import FlatRow, flatten_series, format_csv
from app.measures.queries import list_revisions, list_threads
from app.measures.results import compute_or_reuse_result, compute_result
from app.measures.schemas import (
    Breakdown,
    BreakdownQuery,
    MeasuredRevisionPage,
    MeasuredThreadPage,
    Measures,
    MeasuresQuery,
    RevisionsQuery,
    Series,
    SeriesQuery,
    ThreadsQuery,
)

router = create_authenticated_router("measures")


class CsvResponse(Response):
    """A response whose body is CSV text."""

    media_type = "text/csv"


@router.get("/measures")
async def get_measures(
    query: Annotated[MeasuresQuery, Query()], caller: Reader, service: CurrentService
) -> Measures:
    """Return drop-off, the rewrite rate and completion, as evalr defines them."""
    return await compute_or_reuse_result(service, caller.tenant, query, compute_total)


@router.get("/measures/series")
async def get_series(
    query: Annotated[SeriesQuery, Query()], caller: Reader, service: CurrentService
) -> Series:
    """Return the measures for each period, including empty periods."""
    compute = partial(compute_series, period=query.interval)
    return await compute_or_reuse_result(service, caller.tenant, query, compute)


@router.get("/measures/series/rows")
async def get_series_rows(
    query: Annotated[SeriesQuery, Query()], caller: Reader, service: CurrentService
) -> list[FlatRow]:
    """Return the series as one flat object per period."""
    return flatten_series(await get_series(query, caller, service))


@router.get("/measures/series.csv", response_class=CsvResponse)
async def get_series_csv(
    query: Annotated[SeriesQuery, Query()], caller: Reader, service: CurrentService
) -> str:
    """Return the series as CSV, with one row per period."""
    return format_csv(await get_series_rows(query, caller, service))


@router.get("/measures/breakdown")
async def get_breakdown(
    query: Annotated[BreakdownQuery, Query()], caller: Reader, service: CurrentService
) -> Breakdown:
    """Return the measures for each value of `by`. A thread has its last turn's agent and labels."""
    compute = partial(compute_breakdown, dimension=query.by)
    return await compute_or_reuse_result(service, caller.tenant, query, compute)


@router.get("/measures/threads")
async def list_measured_threads(
    query: Annotated[ThreadsQuery, Query()], caller: Reader, service: CurrentService
) -> MeasuredThreadPage:
    """List the threads that drop-off and completion count, newest first."""
    compute = partial(list_threads, query=query)
    return await compute_result(service, caller.tenant, query, compute)


@router.get("/measures/revisions")
async def list_measured_revisions(
    query: Annotated[RevisionsQuery, Query()], caller: Reader, service: CurrentService
) -> MeasuredRevisionPage:
    """List the agents' revisions that the rewrite rate counts, newest first."""
    compute = partial(list_revisions, query=query)
    return await compute_result(service, caller.tenant, query, compute)
