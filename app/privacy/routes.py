"""The routes that erase a thread or a workspace, or reset a workspace."""

from typing import Annotated

from fastapi import Query

from app.auth.authorization import create_authenticated_router
from app.base.errors import Conflict, NotFound
from app.base.identifiers import ForeignId
from app.jobs.dependencies import CurrentJobSubmitter
from app.jobs.schemas import Job
from app.labels.queries import count_labels
from app.log.workspaces import get_workspace_including_hidden
from app.privacy.state import ErasureParams
from app.privacy.tasks import ERASURE_JOB, RESET_JOB
from app.privacy.workspaces import is_thread_known, run_erasure_step

router = create_authenticated_router("erasure")


@router.delete("/workspaces/{workspace_id}/threads/{thread_id}", status_code=202)
async def erase_thread(
    workspace_id: str,
    thread_id: ForeignId,
    submitter: CurrentJobSubmitter,
    unseen: Annotated[bool, Query(description="Erase it even if none of it has arrived")] = False,
) -> Job:
    """Erase a thread and the artifacts that only it used. If resent, they are dropped.

    The job's result says which datasets changed, and which judges were trained on it.
    """
    workspace = await get_workspace_including_hidden(submitter.conn, submitter.tenant, workspace_id)
    if not unseen and not await is_thread_known(submitter.conn, workspace, thread_id):
        raise NotFound(
            f"`{workspace_id}` has no thread `{thread_id}`. If it may still arrive, "
            "erase it with `?unseen=true`."
        )
    params = ErasureParams(kind="thread", workspace=workspace.key, thread_id=thread_id)
    return await submitter.submit_job(ERASURE_JOB.name, params)


@router.delete("/workspaces/{workspace_id}", status_code=202)
async def erase_workspace(workspace_id: str, submitter: CurrentJobSubmitter) -> Job:
    """Erase all of a workspace's threads and artifacts. New ones are still accepted."""
    workspace = await get_workspace_including_hidden(submitter.conn, submitter.tenant, workspace_id)
    return await submitter.submit_job(
        ERASURE_JOB.name, ErasureParams(kind="workspace", workspace=workspace.key)
    )


@router.post("/workspaces/{workspace_id}/reset", status_code=202)
async def reset_workspace(
    workspace_id: str,
    submitter: CurrentJobSubmitter,
    discard_labels: Annotated[
        bool, Query(description="Reset even if it has review labels")
    ] = False,
) -> Job:
    """Delete the copy of the log, with its verdicts and scores, so that it can be sent again.

    Datasets stay, and what was erased stays erased. You can send the log at once: a delivery waits
    up to 30 seconds for a large workspace to be emptied.
    """
    workspace = await get_workspace_including_hidden(submitter.conn, submitter.tenant, workspace_id)
    if not discard_labels and (label_count := await count_labels(submitter.conn, workspace.key)):
        raise Conflict(
            f"Reviewers gave {label_count} labels in `{workspace_id}`, which are not in the log. "
            "Build a dataset to keep them, then reset with `?discard_labels=true`.",
            code="in_use",
        )
    params = ErasureParams(kind="reset", workspace=workspace.key)
    job = await submitter.submit_job(RESET_JOB.name, params)
    await run_erasure_step(submitter.conn, submitter.tenant, job.id, params)
    return job
