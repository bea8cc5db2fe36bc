"""Replays a turn on a `model` candidate. The agent runs in a sandbox, the requests here."""

import asyncio
import time
from dataclasses import replace

from pydantic_ai import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models import Model

from app.config import ModelConfig
from app.db.pool import TRANSIENT_DATABASE_ERRORS
from app.experiments.outcomes import TurnOutcome, build_replayed_outcome
from app.experiments.queries import Experiment
from app.experiments.sandbox.messages import ModelCall, StartReplay
from app.experiments.sandbox.pool import SandboxExited, SandboxPool
from app.experiments.schemas import ItemUsage
from app.integrations.errors import CallFailed, find_cause
from app.integrations.meter import Meter, open_meter
from app.integrations.models.agents import build_agent_model
from app.service import Service
from evalr_connector.protocol import ReplayCall
from evalr_connector.serialization import sanitize_json

_SANDBOX_TIMEOUT_SECONDS = 1e9
"""Disables the sandbox's timeout, since only the worker knows how long a replay was throttled."""


class _ReplayTimer:
    """Measures a replay's duration, excluding waits for a rate limit or for the budget."""

    def __init__(self, meter: Meter, timeout_seconds: float) -> None:
        self._meter = meter
        self._timeout_seconds = timeout_seconds
        self._start_time = time.monotonic()

    @property
    def elapsed_seconds(self) -> float:
        """The time since the replay started, minus the meter's `wait_seconds`."""
        return max(time.monotonic() - self._start_time - self._meter.wait_seconds, 0)

    def get_remaining_seconds(self) -> float:
        """Return the time until the timeout, or raise `TimeoutError` if it has passed."""
        remaining_seconds = self._timeout_seconds - self.elapsed_seconds
        if remaining_seconds <= 0:
            raise TimeoutError
        return remaining_seconds


async def replay_on_model(
    service: Service, experiment: Experiment, config: ModelConfig, call: ReplayCall
) -> TurnOutcome:
    """Replay `call` on the experiment's `model` candidate, charging the experiment's budget.

    A timeout, a failed model call or a crash of the sandbox is returned as the outcome.
    """
    candidate = experiment.setup.candidate
    start_message = StartReplay(
        candidate.instructions or "", call.model_copy(update={"timeout": _SANDBOX_TIMEOUT_SECONDS})
    )
    model = await _load_model(service, config)
    pool = service.get_resource(SandboxPool)
    async with pool.acquire_sandbox(experiment.tenant, candidate.artifact_types or []) as sandbox:
        with open_meter(service, experiment.budget) as meter:
            timer, timeout = _ReplayTimer(meter, call.timeout), asyncio.timeout(call.timeout)

            async def handle_model_call(model_call: ModelCall) -> ModelResponse:
                timeout.reschedule(None)  # During a request, the meter enforces the timeout.
                meter.request_timeout = timer.get_remaining_seconds()
                response = await _send_model_request(model, model_call)
                now = asyncio.get_running_loop().time()
                timeout.reschedule(now + timer.get_remaining_seconds())
                return response

            try:
                async with timeout:
                    reply = await sandbox.run_replay(start_message, handle_model_call)
                outcome = build_replayed_outcome(call.seed, reply)
            except (TimeoutError, SandboxExited, CallFailed) as error:
                outcome = TurnOutcome.from_problem(_convert_replay_error(error, call.timeout))
    usage = ItemUsage(
        latency=None if outcome.context is None else timer.elapsed_seconds,
        input_tokens=meter.input_tokens,
        output_tokens=meter.output_tokens,
        cost=meter.cost,
    )
    return replace(outcome, usage=usage)


def _create_model_cache(_service: Service) -> dict[ModelConfig, Model]:
    """Create a service's empty cache of pydantic-ai models, by configuration."""
    return {}


async def _load_model(service: Service, config: ModelConfig) -> Model:
    """Return the service's client of a model. Building one imports an SDK, so it uses a thread."""
    models = service.get_resource(_create_model_cache)
    if config not in models:
        models[config] = await asyncio.to_thread(build_agent_model, config)
    return models[config]


async def _send_model_request(model: Model, call: ModelCall) -> ModelResponse:
    """Return the model's sanitized response, or raise `CallFailed` or a database outage."""
    try:
        response = await model.request(model.prepare_messages(call.messages), None, call.parameters)
    except Exception as error:  # The SDKs wrap the transport's errors in their own.
        for error_type in (CallFailed, *TRANSIENT_DATABASE_ERRORS):
            if cause := find_cause(error, error_type):
                raise cause from None
        detail = f"The model's response could not be parsed ({type(error).__name__})."
        raise CallFailed("unreadable", detail, raw=str(error)) from None
    if response.finish_reason == "length":
        detail = "The model's response was truncated. The operator can raise its max_output_tokens."
        raise CallFailed("cut_off", detail, raw=response.text)
    for part in response.parts:  # artifactr rejects unpaired surrogates.
        if isinstance(part, TextPart):
            part.content = sanitize_json(part.content)
        elif isinstance(part, ToolCallPart):
            part.args = sanitize_json(part.args)
    return response


def _convert_replay_error(error: Exception, timeout_seconds: float) -> CallFailed:
    """Convert a timeout or a sandbox's exit to a `CallFailed`. Return a `CallFailed` as it is."""
    if isinstance(error, CallFailed):
        return error
    if isinstance(error, TimeoutError):
        return CallFailed("timed_out", f"The turn took more than {timeout_seconds:g} s.")
    return CallFailed("sandbox_died", "The replay's process died, perhaps for lack of memory.")
