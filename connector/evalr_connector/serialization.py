"""Conversion of envelopes and schemas to the JSON that the service accepts."""

import json
import math
import re
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from artifactr.core import ArtifactArchived, ArtifactChanged, ArtifactCreated, Envelope
from artifactr.workspace import Workspace
from pydantic import BaseModel

from evalr_connector.artifact_versions import VersionCache, VersionRenderer

type JsonObject = dict[str, Any]

MAX_JSON_DEPTH = 190
"""The service accepts 200 levels of nesting. The other 10 are reserved for the request body."""

_NUL_OR_SURROGATE = re.compile("[\x00\ud800-\udfff]")


def encode_json(value: object) -> bytes:
    """Return `value` as compact UTF-8 JSON."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def sanitize_json(value: Any, depth: int = 0) -> Any:
    """Return a copy of the JSON `value` that Postgres can store.

    A NUL or a lone surrogate becomes U+FFFD. A NaN, an infinity or a container nested deeper than
    `MAX_JSON_DEPTH` becomes `None`.
    """
    if isinstance(value, str):
        return _NUL_OR_SURROGATE.sub("\ufffd", value)
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if not isinstance(value, dict | list | tuple):
        return value
    if depth >= MAX_JSON_DEPTH:
        return None
    if isinstance(value, dict):
        return {sanitize_json(key): sanitize_json(item, depth + 1) for key, item in value.items()}
    return [sanitize_json(item, depth + 1) for item in value]


def build_log_schema(model: type[BaseModel]) -> JsonObject:
    """Return the JSON Schema of `model`, with the property names that its values have in the log.

    Those are the field names, or the aliases if `model` sets `serialize_by_alias`.
    """
    by_alias = model.model_config.get("serialize_by_alias", False)
    return sanitize_json(model.model_json_schema(by_alias=by_alias))


async def serialize_envelopes(
    workspace: Workspace, envelopes: Sequence[Envelope], version_cache: VersionCache | None = None
) -> AsyncGenerator[JsonObject]:
    """Yield each envelope as sanitized JSON, adding `rendered` to each artifact version.

    A version that the application can no longer load or render gets `rendered.error`. Only errors
    of the workspace's storage are raised.
    """
    renderer = VersionRenderer(workspace, envelopes, version_cache or VersionCache())
    for envelope in envelopes:
        # Only `ts` is dumped in JSON mode, which raises for a lone surrogate.
        serialized = envelope.model_dump() | envelope.model_dump(mode="json", include={"ts"})
        if isinstance(envelope.event, ArtifactCreated | ArtifactChanged | ArtifactArchived):
            serialized["rendered"] = await renderer.render_version(envelope.seq, envelope.event)
        yield sanitize_json(serialized)
