"""The HTTP routes of datasets, their versions and their examples."""

from typing import Annotated

from fastapi import Query, Request
from fastapi.responses import StreamingResponse

from app.auth.authorization import Admin, Reader, create_authenticated_router
from app.base.identifiers import Name
from app.datasets import queries
from app.datasets.builds import plan_build
from app.datasets.exports import export_csv, export_json_lines
from app.datasets.imports.uploads import parse_upload, store_upload
from app.datasets.langfuse_sync import plan_sync
from app.datasets.records import Split
from app.datasets.schemas import (
    DatasetDetails,
    DatasetPage,
    DatasetRequest,
    ExampleDetails,
    ExamplePage,
    FileFormat,
    ImportOptions,
    LangfuseSyncRequest,
)
from app.datasets.tasks import BUILD_JOB, IMPORT_JOB, SYNC_JOB
from app.http.bodies import MB
from app.http.dependencies import CurrentService, RequestedPage, Transaction
from app.jobs.dependencies import CurrentJobSubmitter
from app.jobs.schemas import Job

router = create_authenticated_router("datasets")

VersionParameter = Annotated[str | None, Query(description="By default the latest")]
SplitParameter = Annotated[Split | None, Query(description="By default every example")]

MAX_UPLOAD_BYTES = 128 * MB
_BINARY_CONTENT = {"schema": {"type": "string", "format": "binary"}}
_UPLOAD_OPENAPI = {
    "requestBody": {
        "description": "The file, gzipped or not, under any content type",
        "required": True,
        "content": {"application/octet-stream": _BINARY_CONTENT},
    }
}
_EXPORT_MEDIA_TYPES = {"jsonl": "application/x-ndjson", "csv": "text/csv"}


@router.post("/datasets", status_code=202)
async def build_dataset(
    body: DatasetRequest, submitter: CurrentJobSubmitter, service: CurrentService
) -> Job:
    """Build a version from the logs. If the examples are unchanged, so is the version."""
    params = await plan_build(service, submitter.conn, submitter.tenant, body)
    return await submitter.submit_job(BUILD_JOB.name, params, resource=f"/datasets/{body.name}")


@router.post(
    "/datasets/{name}/import",
    status_code=202,
    max_body_size=MAX_UPLOAD_BYTES,
    openapi_extra=_UPLOAD_OPENAPI,
)
async def import_dataset(
    name: Name,
    options: Annotated[ImportOptions, Query()],
    request: Request,
    submitter: CurrentJobSubmitter,
) -> Job:
    """Create a version from a file's examples. Any invalid example rejects the whole file."""
    upload = await parse_upload(submitter.conn, submitter.tenant, await request.body(), options)
    job = await submitter.submit_job(
        IMPORT_JOB.name, {"erased": upload.erased_count}, resource=f"/datasets/{name}"
    )
    await store_upload(submitter.conn, submitter.tenant, name, job.id, upload)
    return job


@router.get(
    "/datasets/{name}/export",
    response_class=StreamingResponse,
    responses={200: {"content": dict.fromkeys(_EXPORT_MEDIA_TYPES.values(), _BINARY_CONTENT)}},
)
async def export_dataset(
    name: str,
    caller: Reader,
    service: CurrentService,
    format: FileFormat = "jsonl",
    version: VersionParameter = None,
    split: SplitParameter = None,
) -> StreamingResponse:
    """Download JSON Lines for `evalr.Dataset.from_records`, or CSV with formulas escaped."""
    async with service.db.connection() as conn:
        dataset = await queries.get_dataset_version(conn, caller.tenant, name, version)
    export_examples = export_csv if format == "csv" else export_json_lines
    filename = "-".join(filter(None, [dataset.name, dataset.version, split]))
    return StreamingResponse(
        export_examples(service, dataset, split),
        media_type=_EXPORT_MEDIA_TYPES[format],
        headers={"Content-Disposition": f'attachment; filename="{filename}.{format}"'},
    )


@router.post("/datasets/{name}/langfuse-syncs", status_code=202)
async def sync_dataset_to_langfuse(
    name: str,
    submitter: CurrentJobSubmitter,
    service: CurrentService,
    body: LangfuseSyncRequest | None = None,
) -> Job:
    """Copy a version to a dataset in the tenant's Langfuse. Only items that differ are written."""
    plan = await plan_sync(service, submitter.conn, submitter.tenant, name, body)
    return await submitter.submit_job(SYNC_JOB.name, plan, resource=f"/datasets/{plan.reference}")


@router.get("/datasets")
async def list_datasets(caller: Reader, conn: Transaction, page: RequestedPage) -> DatasetPage:
    """List the latest version of each dataset, in order of name."""
    return DatasetPage.from_page(await queries.list_latest_versions(conn, caller.tenant, page))


@router.get("/datasets/{name}")
async def get_dataset(
    name: str, caller: Reader, conn: Transaction, version: VersionParameter = None
) -> DatasetDetails:
    """Get a dataset's latest version, or the one in `version` or `name@version`."""
    dataset = await queries.get_dataset_version(conn, caller.tenant, name, version)
    return await queries.fetch_version_details(conn, dataset)


@router.delete("/datasets/{name}", status_code=204)
async def delete_dataset(name: Name, caller: Admin, conn: Transaction) -> None:
    """Delete every version of a dataset."""
    await queries.delete_dataset(conn, caller.tenant, name)


@router.get("/datasets/{name}/versions")
async def list_dataset_versions(
    name: str, caller: Reader, conn: Transaction, page: RequestedPage
) -> DatasetPage:
    """List a dataset's versions, newest first."""
    return DatasetPage.from_page(await queries.list_versions(conn, caller.tenant, name, page))


@router.get("/datasets/{name}/versions/{version}")
async def get_dataset_version(
    name: str, version: str, caller: Reader, conn: Transaction
) -> DatasetDetails:
    """Get one version of a dataset."""
    dataset = await queries.get_dataset_version(conn, caller.tenant, name, version)
    return await queries.fetch_version_details(conn, dataset)


@router.delete("/datasets/{name}/versions/{version}", status_code=204)
async def delete_dataset_version(name: str, version: str, caller: Admin, conn: Transaction) -> None:
    """Delete one version of a dataset."""
    dataset = await queries.get_dataset_version(conn, caller.tenant, name, version)
    await queries.delete_version(conn, dataset)


@router.get("/datasets/{name}/examples")
async def list_examples(
    name: str,
    caller: Reader,
    conn: Transaction,
    page: RequestedPage,
    version: VersionParameter = None,
    split: SplitParameter = None,
) -> ExamplePage:
    """List examples in the order of the log or of the file. Large examples shorten a page."""
    dataset = await queries.get_dataset_version(conn, caller.tenant, name, version)
    return ExamplePage.from_page(await queries.list_examples(conn, dataset, split, page))


@router.get("/datasets/{name}/examples/{example_id}")
async def get_example(
    name: str, example_id: str, caller: Reader, conn: Transaction, version: VersionParameter = None
) -> ExampleDetails:
    """Get one example of a dataset by its id."""
    dataset = await queries.get_dataset_version(conn, caller.tenant, name, version)
    return (await queries.get_example(conn, dataset, example_id)).details
