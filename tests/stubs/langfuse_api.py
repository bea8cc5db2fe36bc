"""The behaviour of one Langfuse project's public API, as the `langfuse` SDK 5.4 describes it.

The ingestion route, which the SDK no longer covers, follows the source of Langfuse's server.
"""

import json
import re
import secrets
from dataclasses import dataclass, field
from datetime import UTC, datetime
from math import ceil, inf
from urllib.parse import unquote

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

MAX_BATCH_BYTES = 3_500_000
ROUTES = []


@dataclass
class Request:
    """A request that a project received."""

    method: str
    path: str
    """The path after /api/public."""
    query: dict
    headers: dict
    body: bytes
    received_at: float
    status: int = 0
    """The status of the response."""

    @property
    def json(self):
        return json.loads(self.body)


@dataclass
class Response:
    """A response with a JSON body."""

    status: int
    body: dict
    headers: dict = field(default_factory=dict)


class ApiError(Exception):
    """Ends a request with an error response."""

    def __init__(self, status, message, headers=None):
        self.response = Response(status, {"message": message}, headers or {})


@dataclass
class _ScriptedFailure:
    status: int
    remaining_count: float
    path: str
    headers: dict
    is_applied: bool


def register_route(method, path):
    """Register a method of `Project` as a route's handler. `{}` in `path` is a parameter."""

    def register_handler(handler):
        ROUTES.append((method, re.compile(path.replace("{}", "([^/]+)")), handler))
        return handler

    return register_handler


class Project:
    """The data that one key pair can access, stored as JSON with the API's field names."""

    def __init__(self, tenant, base_url):
        self.id = _generate_id()
        self.tenant = tenant
        self.base_url = base_url
        self.public_key = f"pk-lf-{_generate_id()}"
        self.secret_key = f"sk-lf-{_generate_id()}"
        self.requests = []
        self.spans = []
        self.configs = []
        self.datasets = {}
        self.get_rejection_status = lambda score: None
        """Returns the status with which the ingestion route rejects a score, or `None`."""
        self._scores = {}
        self._item_history = []
        self._failures = []
        self._seen_event_ids = set()

    @property
    def scores(self):
        return list(self._scores.values())

    def list_items(self, dataset_name, as_of=None):
        """Return a dataset's active items, newest first, now or at the time `as_of`."""
        items_by_id = {
            item_id: item
            for written_at, item_id, item in list(self._item_history)
            if not as_of or written_at <= as_of
        }
        return [
            item
            for item in reversed(items_by_id.values())
            if item and item["datasetName"] == dataset_name and item["status"] == "ACTIVE"
        ]

    def fail_requests(
        self, status, *, times=1, path="", retry_after=None, location=None, applied=False
    ):
        """Respond with `status` to the next `times` requests whose path contains `path`.

        `times=inf` lasts until `clear_failures`. With `applied`, the request still takes effect.
        """
        headers = _drop_nulls({"Retry-After": retry_after, "Location": location})
        self._failures.append(_ScriptedFailure(status, times, path, headers, applied))

    def clear_failures(self):
        """Remove all scripted failures and score rejections."""
        self._failures = []
        self.get_rejection_status = lambda score: None

    def handle_request(self, request):
        """Record `request` and return its response, or raise `ApiError`."""
        self.requests.append(request)
        for failure in self._failures:
            if failure.remaining_count and failure.path in request.path:
                failure.remaining_count -= 1
                if failure.is_applied:
                    self._dispatch_request(request)
                message = f"Scripted failure {failure.status}"
                raise ApiError(failure.status, message, failure.headers)
        return self._dispatch_request(request)

    def _dispatch_request(self, request):
        for method, pattern, handler in ROUTES:
            match = pattern.fullmatch(request.path)
            if match and method == request.method:
                result = handler(self, request, *map(unquote, match.groups()))
                return result if isinstance(result, Response) else Response(200, result)
        raise ApiError(404, "No such route")

    @register_route("GET", "/projects")
    def _list_projects(self, request):
        organization = {"id": "organization", "name": "Organization"}
        project = {"id": self.id, "name": self.tenant, "organization": organization, "metadata": {}}
        return {"data": [project]}

    @register_route("POST", "/ingestion")
    def _ingest_events(self, request):
        if len(request.body) > MAX_BATCH_BYTES:
            raise ApiError(413, "Body exceeded 3.5mb limit")
        successes, errors = [], []
        for event in request.json["batch"]:
            error = "Only score-create events are accepted"
            if event["type"] == "score-create":
                error = _find_score_error(event["body"])
            status = 400 if error else self.get_rejection_status(event["body"])
            if status:
                message = "Invalid request data" if status == 400 else "Internal Server Error"
                errors.append(
                    {"id": event["id"], "status": status, "message": message, "error": error}
                )
                continue
            successes.append({"id": event["id"], "status": 201})
            if event["id"] not in self._seen_event_ids:
                self._seen_event_ids.add(event["id"])
                self._store_score(event["body"], event["timestamp"])
        return Response(207, {"successes": successes, "errors": errors})

    @register_route("POST", "/scores")
    def _create_scores(self, request):
        """Store the valid scores of a list. The SDK's own score queue calls this route."""
        scores, errors = request.json, []
        for score in scores:
            if error := _find_score_error(score):
                errors.append({"message": error})
            else:
                self._store_score(score, score.get("timestamp") or datetime.now(UTC).isoformat())
        if not errors:
            return Response(202, {"message": "Accepted"})
        counts = {"accepted": len(scores) - len(errors), "rejected": len(errors)}
        return Response(207, counts | {"errors": errors})

    def _store_score(self, body, timestamp):
        """Upsert a score by id, name and date, or drop it silently if it violates its config."""
        score = {"id": _generate_id(), **_drop_nulls(body), "timestamp": timestamp}
        config = {config["id"]: config for config in self.configs}.get(score.get("configId"))
        if "configId" not in score or (config and _is_valid_value(score["value"], config)):
            date = datetime.fromisoformat(timestamp).astimezone(UTC).date()
            self._scores[score["id"], score["name"], date] = score

    @register_route("POST", "/score-configs")
    def _create_config(self, request):
        config = self._build_record(request.json, isArchived=False)
        if not re.fullmatch(r"[\w .()-]{1,35}", config["name"]):
            raise ApiError(400, "Invalid request data: name")
        if (config["dataType"] == "CATEGORICAL") != bool(config.get("categories")):
            raise ApiError(400, "Invalid request data: categories")
        if config.get("minValue", -inf) >= config.get("maxValue", inf):
            raise ApiError(400, "Maximum value must be greater than Minimum value")
        self.configs.append(config)
        return config

    @register_route("GET", "/score-configs")
    def _list_configs(self, request):
        return _build_page(self.configs[::-1], request)

    @register_route("POST", "/v2/datasets")
    def _upsert_dataset(self, request):
        name = request.json["name"]
        previous = self.datasets.get(name) or self._build_record({}, metadata=None)
        updated_at = datetime.now(UTC).isoformat()
        self.datasets[name] = previous | _drop_nulls(request.json) | {"updatedAt": updated_at}
        return self.datasets[name]

    @register_route("GET", "/v2/datasets")
    def _list_datasets(self, request):
        return _build_page(list(self.datasets.values()), request)

    @register_route("GET", "/v2/datasets/{}")
    def _get_dataset(self, request, name):
        if name not in self.datasets:
            raise ApiError(404, "Dataset not found")
        return self.datasets[name]

    @register_route("POST", "/dataset-items")
    def _upsert_item(self, request):
        fields, now = _drop_nulls(request.json), datetime.now(UTC)
        dataset = self._get_dataset(request, fields["datasetName"])
        defaults = {"input": None, "expectedOutput": None, "metadata": None, "mediaReferences": []}
        previous = self._find_item(fields.get("id")) or self._build_record(
            defaults, datasetId=dataset["id"]
        )
        if previous["datasetId"] != dataset["id"]:
            raise ApiError(409, "The item's id belongs to another dataset")
        item = previous | {"status": "ACTIVE"} | fields | {"updatedAt": now.isoformat()}
        self._item_history.append((now, item["id"], item))
        return item

    @register_route("GET", "/dataset-items")
    def _list_item_page(self, request):
        name, version = request.query["datasetName"], request.query.get("version")
        self._get_dataset(request, name)
        as_of = datetime.fromisoformat(version) if version else None
        return _build_page(self.list_items(name, as_of), request)

    @register_route("GET", "/dataset-items/{}")
    def _get_item(self, request, item_id):
        item = self._find_item(item_id)
        if item is None:
            raise ApiError(404, "Dataset item not found")
        return item

    @register_route("DELETE", "/dataset-items/{}")
    def _delete_item(self, request, item_id):
        self._get_item(request, item_id)
        self._item_history.append((datetime.now(UTC), item_id, None))
        return {"message": "Dataset item successfully deleted"}

    def _find_item(self, item_id):
        history = reversed(self._item_history)
        return next((item for _, entry_id, item in history if entry_id == item_id), None)

    @register_route("POST", "/otel/v1/traces")
    def _ingest_spans(self, request):
        export_request = ExportTraceServiceRequest.FromString(request.body)
        self.spans += [
            {
                "name": span.name,
                "traceId": span.trace_id.hex(),
                "id": span.span_id.hex(),
                "parentId": span.parent_span_id.hex() or None,
                "attributes": decode_otlp_attributes(span),
            }
            for resource in export_request.resource_spans
            for scope in resource.scope_spans
            for span in scope.spans
        ]
        return {}

    def _build_record(self, fields, **overrides):
        now = datetime.now(UTC).isoformat()
        defaults = {"id": _generate_id(), "projectId": self.id, "createdAt": now, "updatedAt": now}
        return defaults | fields | overrides


def decode_otlp_attributes(record):
    """Return the attributes of an OTLP span or log record as a dict."""
    return {
        attribute.key: getattr(attribute.value, attribute.value.WhichOneof("value"))
        for attribute in record.attributes
    }


def _find_score_error(body):
    """Return the reason why Langfuse would reject a score, or `None` if it is valid."""
    score = _drop_nulls(body)
    value, data_type = score.get("value"), score.get("dataType")
    is_number, is_text = type(value) in (int, float), isinstance(value, str)
    is_valid_by_type = {
        "NUMERIC": is_number,
        "BOOLEAN": is_number and value in (0, 1),
        "CATEGORICAL": is_text,
        # Langfuse counts UTF-16 code units.
        "TEXT": is_text and 1 <= len(value.encode("utf-16-le")) // 2 <= 500,
        None: is_number or is_text,
    }
    if len(score.keys() & {"traceId", "sessionId", "datasetRunId"}) != 1:
        return "Provide exactly one of traceId, sessionId or datasetRunId"
    if "observationId" in score and "traceId" not in score:
        return "observationId requires traceId"
    if not score.get("name") or not is_valid_by_type.get(data_type):
        return f"Not a {data_type} score"
    return None


def _is_valid_value(value, config):
    if config["dataType"] == "CATEGORICAL":
        return value in [category["label"] for category in config["categories"]]
    if config["dataType"] == "NUMERIC":
        return config.get("minValue", -inf) <= value <= config.get("maxValue", inf)
    return True


def _build_page(rows, request):
    page, limit = int(request.query.get("page", 1)), int(request.query.get("limit", 50))
    if limit > 100:
        raise ApiError(400, "Invalid request data: limit")
    meta = {
        "page": page,
        "limit": limit,
        "totalItems": len(rows),
        "totalPages": ceil(len(rows) / limit),
    }
    return {"data": rows[(page - 1) * limit : page * limit], "meta": meta}


def _drop_nulls(fields):
    return {name: value for name, value in fields.items() if value is not None}


def _generate_id():
    return secrets.token_hex(8)
