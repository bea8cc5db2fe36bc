"""Write-back: committing each of the service's verdicts to its workspace as feedback, once.

The service lists the verdicts whose feedback it has not yet seen in the log. Each feedback is
committed under a claim, in one transaction with a cursor named after the verdict. That prevents a
duplicate after a restart, from a second process, and when a restored service judges a turn again.
"""

import asyncio
import time
import uuid
from datetime import timedelta

from artifactr.core import (
    ArtifactTarget,
    EvaluatorActor,
    Feedback,
    GiveFeedback,
    Hides,
    NotFound,
    Rejection,
    ValidationFailed,
    get_feedback_type,
    load_feedback,
)
from artifactr.telemetry import untraced
from artifactr.workspace import ThreadBusy, Workspace

from evalr_connector.client import ServiceClient
from evalr_connector.errors import ErrorLogger, format_validation_errors
from evalr_connector.scheduler import DeliveryScheduler
from evalr_connector.serialization import JsonObject, sanitize_json

CLAIM_ID = "evalr-connector/write-back"
"""The id passed to `claim_thread`, which is the only lock that a workspace offers."""
CURSOR_PREFIX = "evalr-connector/verdicts/"
"""Applications store these cursors, so changing the prefix would write verdicts twice."""
CLAIM_TTL = timedelta(seconds=10)
MAX_CLAIM_ATTEMPTS = 20
CLAIM_RETRY_STEP_SECONDS = 0.01
MAX_CONCURRENT_WORKSPACES = 4
LONG_POLL_SECONDS = 25
VERDICT_PAGE_SIZE = 100
MAX_REASON_LENGTH = 1000
RESCAN_POLL_INTERVALS = 60
"""How long the verdict feed is followed before it is read from its start, in poll intervals."""
RETRY_POLL_INTERVALS = 5
"""The maximum delay before the feed is read from its start after a failure, in poll intervals."""


class VerdictWriter:
    """Follows all of the tenant's verdicts with one long poll, and writes them back."""

    def __init__(
        self, client: ServiceClient, scheduler: DeliveryScheduler, *, poll_interval: float
    ) -> None:
        self._client = client
        self._scheduler = scheduler
        self._poll_interval = poll_interval
        self._semaphore = asyncio.Semaphore(MAX_CONCURRENT_WORKSPACES)
        self._error_logger = ErrorLogger("verdict write-back")

    async def run_forever(self) -> None:
        """Write verdicts back until cancelled. Errors are logged and retried."""
        while True:
            await self._client.wait_for_backoff()
            try:
                await self._scan_feed()
            except Exception as error:
                self._error_logger.log_exception(error)
                await asyncio.sleep(self._poll_interval)

    async def _scan_feed(self) -> None:
        """Write the awaiting verdicts from the feed's start, and follow it until a deadline.

        A verdict that this scan skips or fails to write is still awaiting in the next scan.
        """
        deadline = time.monotonic() + RESCAN_POLL_INTERVALS * self._poll_interval
        cursor: int | None = None
        failed_workspace_ids: set[str] = set()
        has_more_pages = True
        while has_more_pages or time.monotonic() < deadline:
            wait_seconds = min(max(deadline - time.monotonic(), 0), LONG_POLL_SECONDS)
            with untraced():
                page = await self._client.get_awaiting_verdicts(
                    cursor=cursor, wait_seconds=wait_seconds, limit=VERDICT_PAGE_SIZE
                )
            has_more_pages = page["next_cursor"] is not None
            verdicts_by_workspace: dict[str, list[JsonObject]] = {}
            for verdict in page["items"]:
                cursor = verdict["position"]
                # After a failure, a workspace's later verdicts are skipped to preserve their order.
                if verdict["workspace_id"] not in failed_workspace_ids:
                    verdicts_by_workspace.setdefault(verdict["workspace_id"], []).append(verdict)
            successes = await asyncio.gather(
                *(
                    self._write_with_retries(workspace_id, verdicts)
                    for workspace_id, verdicts in verdicts_by_workspace.items()
                )
            )
            for workspace_id, has_succeeded in zip(verdicts_by_workspace, successes, strict=True):
                if not has_succeeded:
                    failed_workspace_ids.add(workspace_id)
                    retry_time = time.monotonic() + RETRY_POLL_INTERVALS * self._poll_interval
                    deadline = min(deadline, retry_time)
        if not failed_workspace_ids:
            self._error_logger.log_recovery()

    async def _write_with_retries(self, workspace_id: str, verdicts: list[JsonObject]) -> bool:
        """Write one workspace's `verdicts`, retrying while another process holds the claim.

        Returns `False` on failure. A workspace that this connector has not opened is skipped.
        """
        workspace = self._scheduler.create_handle(workspace_id)
        if workspace is None:
            return True
        try:
            for attempt in range(1, MAX_CLAIM_ATTEMPTS + 1):
                try:
                    async with self._semaphore:
                        await self._write_under_claim(workspace, verdicts)
                except ThreadBusy:
                    await asyncio.sleep(CLAIM_RETRY_STEP_SECONDS * attempt)
                else:
                    return True
        except Exception as error:
            self._error_logger.log_exception(error)
        finally:
            # The service marks a verdict `written` only when it receives the feedback's envelope.
            self._scheduler.schedule_delivery(workspace_id)
        return False

    async def _write_under_claim(self, workspace: Workspace, verdicts: list[JsonObject]) -> None:
        """Commit `verdicts` in order under the claim, and report each rejected one.

        Raises:
            ThreadBusy: Another process holds the claim.
        """
        claim_holder = uuid.uuid4().hex
        try:
            async with workspace.claim_thread(CLAIM_ID, holder=claim_holder, ttl=CLAIM_TTL):
                for verdict in verdicts:
                    if rejection := await _commit_feedback(workspace, verdict, claim_holder):
                        await self._report_rejection(verdict, rejection)
        except ThreadBusy:
            raise
        except Rejection as rejection:  # The `authorize` hook denied the claim.
            for verdict in verdicts:
                await self._report_rejection(verdict, rejection)

    async def _report_rejection(self, verdict: JsonObject, rejection: Rejection) -> None:
        """Tell the service why the application rejected `verdict` as feedback."""
        field_errors = format_validation_errors(getattr(rejection, "errors", []))
        reason = "; ".join([f"{rejection.code}: {rejection.message}", *field_errors])
        await self._client.post_rejection(verdict["id"], sanitize_json(reason[:MAX_REASON_LENGTH]))


async def _commit_feedback(
    workspace: Workspace, verdict: JsonObject, claim_holder: str
) -> Rejection | None:
    """Commit `verdict` as feedback unless its cursor exists, and return any rejection."""
    cursor_name = f"{CURSOR_PREFIX}{verdict['id']}"
    try:
        command = _build_feedback_command(verdict, await workspace.hidden())
        if not await workspace.cursor(cursor_name):
            evaluator = EvaluatorActor(name=verdict["evaluator"], version=verdict["version"])
            await workspace.as_actor(evaluator).commit(
                command, cursor=(cursor_name, 1), claim=(CLAIM_ID, claim_holder)
            )
    except ThreadBusy:
        raise
    except Rejection as rejection:
        return rejection
    return None


def _build_feedback_command(verdict: JsonObject, hidden: Hides) -> GiveFeedback:
    """Return the validated `GiveFeedback` command for `verdict`.

    Raises:
        Rejection: Its feedback type is unknown, its value is invalid, or its target is in `hidden`.
    """
    try:
        type_name = verdict["feedback_type"]
        value = _rename_fields_to_aliases(get_feedback_type(type_name), verdict["value"])
        command = GiveFeedback(feedback_type=type_name, target=verdict["target"], value=value)
        load_feedback(command.feedback_type, command.target, command.value)
    except Rejection:
        raise
    except Exception as error:
        # A bug in a validator. Raised from `commit`, it would be retried like a storage outage.
        raise ValidationFailed(f"validating the value raised {type(error).__name__}", []) from error
    # The connector never sends feedback on a hidden target, so the verdict would stay `awaiting`.
    if isinstance(command.target, ArtifactTarget):
        if command.target.artifact_id in hidden.artifacts:
            raise NotFound("artifact", command.target.artifact_id)
    elif verdict["thread_id"] in hidden.threads:
        raise NotFound("thread", verdict["thread_id"])
    return command


def _rename_fields_to_aliases(model: type[Feedback], value: JsonObject) -> JsonObject:
    """Return `value` with each field name replaced by its validation alias in `model`.

    artifactr logs feedback by field name, but validates it by alias.
    """
    if not model.model_config.get("validate_by_alias", True):
        return value
    aliases = {
        name: field.validation_alias
        for name, field in model.model_fields.items()
        if isinstance(field.validation_alias, str)
    }
    return {aliases.get(name, name): field_value for name, field_value in value.items()}
