"""Simulated logs for benchmarks. The seed is random unless the variable `SEED` is set."""

import json
import os
import random
import re
from collections.abc import Iterable, Iterator
from datetime import timedelta

from artifactr.core import Envelope, Revision
from artifactr.workspace import Workspace

from bench.harness import JsonObject
from tests.harness.simulation import read_wire_log, simulate_workspace

SEED = int(os.environ.get("SEED") or random.randrange(10**6))
SIMULATED_PERIOD = timedelta(days=90)
MEAN_SECONDS_PER_ENVELOPE = 58
"""How far the simulation's clock advances for each envelope when `time_scale` is 1."""

_QUOTED_ID = re.compile(r'"((?:thread|run|message|artifact)_\d+|prp_[0-9a-f]+|[0-9a-f-]{36})"')


async def generate_workspace(envelope_count: int) -> Workspace:
    """Return a simulated workspace with about `envelope_count` envelopes over 90 days."""
    print(f"Simulating {envelope_count:,} envelopes, SEED={SEED}")
    time_scale = SIMULATED_PERIOD.total_seconds() / MEAN_SECONDS_PER_ENVELOPE / envelope_count
    return await simulate_workspace(envelope_count, seed=SEED, time_scale=time_scale)


async def generate_log(envelope_count: int) -> list[JsonObject]:
    """Return the log of `generate_workspace`, serialized as a connector sends it."""
    return await read_wire_log(await generate_workspace(envelope_count))


def repeat_log(
    log: list[JsonObject], copy_indexes: range, workspace_id: str = "w"
) -> Iterator[JsonObject]:
    """Yield one copy of `log` for each index, which is much faster than simulating a long log.

    Copy N has the suffix `_N` on its ids, and its `seq` values follow those of copy N - 1.
    """
    log_json = json.dumps(log)
    for copy_index in copy_indexes:
        for envelope in json.loads(_QUOTED_ID.sub(rf'"\1_{copy_index}"', log_json)):
            seq = envelope["seq"] + copy_index * len(log)
            yield envelope | {"seq": seq, "workspace_id": workspace_id}


class RepeatedWorkspace:
    """A log from `repeat_log`, with the `Workspace` methods that artifactr's measures call."""

    def __init__(self, original: Workspace, log: Iterable[JsonObject]) -> None:
        self._original = original
        self._log = [Envelope.model_validate(envelope) for envelope in log]

    async def read(self) -> list[Envelope]:
        """Return the whole repeated log."""
        return self._log

    async def revisions(self, artifact_id: str) -> list[Revision]:
        """Return the original artifact's revisions, with the copy's suffix on proposal ids."""
        original_id, _, copy_index = artifact_id.rpartition("_")
        return [
            revision.model_copy(update={"proposal_id": f"{revision.proposal_id}_{copy_index}"})
            if revision.proposal_id
            else revision
            for revision in await self._original.revisions(original_id)
        ]
