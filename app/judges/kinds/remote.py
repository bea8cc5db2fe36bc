"""The `remote` kind: an evaluator in the application, pinned to its version when it was saved."""

from typing import Any

from evalr.core import HandOff, Verdict, get_tracer, judging, verdict_fields
from pydantic import BaseModel

from app.base.errors import InvalidRequest
from app.base.text import sanitize_text
from app.config import EndpointConfig
from app.integrations.endpoints import call_judge, fetch_endpoint_listing
from app.integrations.errors import CallFailed
from app.integrations.meter import get_current_meter
from app.judges.definitions import RemoteJudgeRequest
from app.judges.judge import Judge
from app.judges.kinds.metadata import get_current_metadata
from app.judges.kinds.responses import validate_verdict
from app.service import Service
from evalr_connector.protocol import JudgeCall, ServedJudge


class RemoteEvaluator:
    """Calls an evaluator that the application serves with its `evaluation_router`."""

    def __init__(self, judge: Judge, endpoint: EndpointConfig, remote_name: str) -> None:
        self.name, self.version = judge.name, judge.version
        self.verdict_type = judge.feedback_type.model
        self._endpoint, self._remote_name = endpoint, remote_name
        self._remote_version = judge.pins.remote_version or ""
        self._tracer = get_tracer()

    async def evaluate(self, input: BaseModel, /) -> Verdict[Any]:
        """Return the application's verdict on `input`, or raise `HandOff` or `CallFailed`."""
        with judging(
            self._tracer, evaluator=self.name, version=self.version, verdict_type=self.verdict_type
        ) as run:
            call = JudgeCall(input=input.model_dump(mode="json"), version=self._remote_version)
            reply = await call_judge(self._endpoint, self._remote_name, call)
            verdict, meter = reply.verdict, get_current_meter()
            meter.input_tokens = meter.output_tokens = None
            meter.add_cost(verdict and verdict.cost)
            if verdict is None:
                raise HandOff(reply.hand_off)
            if verdict.version != self._remote_version:
                raise CallFailed(
                    "version_changed",
                    f"`{self._remote_name}` became version {verdict.version} during the call. "
                    "Save the remote judge again to use it.",
                )
            value = validate_verdict(self.verdict_type, verdict.value, verdict.model_dump_json())
            confidence = {
                name: probability
                for name, probability in verdict.confidence.items()
                if name in self.verdict_type.model_fields
            }
            answered_by = verdict.answered_by and sanitize_text(verdict.answered_by)
            get_current_metadata().answered_by = answered_by
            return run.verdict(value, confidence=confidence, cost=verdict.cost)


async def fetch_remote_version(
    service: Service, judge: Judge, definition: RemoteJudgeRequest
) -> str:
    """Return the version of the evaluator that the application serves under `definition.name`.

    Raises:
        InvalidRequest: The endpoint is unreachable, does not serve that name, or serves it with
            types that do not match the judge's.
    """
    endpoint = service.config.get_endpoint(judge.tenant, definition.endpoint)
    try:
        listing = await fetch_endpoint_listing(service, endpoint)
    except CallFailed as error:
        raise InvalidRequest.for_field("endpoint", error.detail) from None
    served_judges = {served.name: served for served in listing.judges}
    if definition.name not in served_judges:
        names = sanitize_text(", ".join(served_judges)) or "none"
        raise InvalidRequest.for_field(
            "name", f"is not a judge of `{endpoint.name}`, which serves {names}"
        )
    _validate_remote_types(judge, served_judges[definition.name])
    return sanitize_text(served_judges[definition.name].version)


def _validate_remote_types(judge: Judge, served: ServedJudge) -> None:
    """Raise `InvalidRequest` if `served` omits a required verdict field or needs other input."""
    remote_names = served.verdict_schema.get("properties", {})
    fields = verdict_fields(judge.feedback_type.model)
    missing = [field.name for field in fields if field.required and field.name not in remote_names]
    if missing or not any(field.name in remote_names for field in fields):
        raise InvalidRequest.for_field(
            "feedback_type",
            f"has {', '.join(missing or judge.feedback_type.model.model_fields)}, "
            f"but `{served.name}` gives {', '.join(remote_names)}",
        )
    if judge.input is not None:
        required_names = served.input_schema.get("required", [])
        missing = [name for name in required_names if name not in judge.input.model.model_fields]
        if missing:
            raise InvalidRequest.for_field(
                "input", f"lacks {', '.join(missing)}, which `{served.name}` reads"
            )
