"""Schemathesis finds no 5xx response, and no response that violates the OpenAPI document.

For a longer search: `FUZZ_EXAMPLES=100 FUZZ_SEED=7 pytest tests/contract/test_fuzzing.py`.
"""

import asyncio
import os
from itertools import count

import pytest
import requests
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.core.failures import FailureGroup
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from tests.contract.example_tenant import populate_tenant_with_training
from tests.contract.operations import REFERENCE_FIELDS, list_operations

EXAMPLES_PER_MODE = int(os.environ.get("FUZZ_EXAMPLES", 5))
SEED = int(os.environ.get("FUZZ_SEED", 1))
CHECKS = [
    not_a_server_error,
    status_code_conformance,
    content_type_conformance,
    response_schema_conformance,
]


# The stubs use `random` in their threads, which Hypothesis attributes to a strategy.
@pytest.mark.filterwarnings("ignore:Do not use the `random` module")
async def test_generated_requests_cause_no_server_error_or_schema_violation(server, document):
    schema = schemathesis.openapi.from_dict(document)
    schema.config.update(base_url=server.url)
    operations = list_operations(document)
    async with server.create_client("fuzzed") as api:
        resource_ids = await populate_tenant_with_training(api)
    with requests.Session() as session:
        session.trust_env = False
        fuzzer = Fuzzer(schema, session, api.key, resource_ids)
        for operation in operations:
            await asyncio.to_thread(fuzzer.fuzz_operation, operation)
    assert not fuzzer.failures, "\n\n".join(fuzzer.failures.values())
    # Error responses alone would leave the schemas of the successful responses unchecked.
    assert len(fuzzer.successful_operations) > 0.75 * len(operations)


class Fuzzer:
    """Sends generated requests, and records the first failed check of each operation."""

    def __init__(self, schema, session, api_key, resource_ids):
        self._schema, self._session, self._resource_ids = schema, session, resource_ids
        self._headers = {"Authorization": f"Bearer {api_key}"}
        self.failures, self.successful_operations = {}, set()

    def fuzz_operation(self, operation):
        """Send the documented example, then generated valid and invalid requests."""
        generator = self._schema[operation.path][operation.method]
        example_body = operation.build_request(self._resource_ids)["json"]
        body_option = {} if example_body is None else {"body": example_body}
        path_values, query_values = operation.get_parameter_values(self._resource_ids)
        example = generator.Case(path_parameters=path_values, query=query_values, **body_option)
        self._check_case(operation, example)
        if operation.parameters or body_option:
            for mode in GenerationMode:
                strategy = generator.as_strategy(generation_mode=mode)
                self._check_generated_cases(operation, strategy, example_body)

    def _check_generated_cases(self, operation, strategy, example_body):
        case_numbers = count()

        @seed(SEED)
        @settings(
            max_examples=EXAMPLES_PER_MODE,
            phases=[Phase.generate],
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
        )
        @given(strategy)
        def check_generated_case(case):
            # Generated names only reach a 404, so three cases in four use existing resources.
            if next(case_numbers) % 4:
                self._use_existing_resources(operation, case, example_body)
            self._check_case(operation, case)

        check_generated_case()

    def _use_existing_resources(self, operation, case, example_body):
        case.path_parameters, query_values = operation.get_parameter_values(self._resource_ids)
        case.query = (case.query or {}) | query_values
        if isinstance(case.body, dict) and isinstance(example_body, dict):
            reference_fields = REFERENCE_FIELDS & example_body.keys() & case.body.keys()
            case.body = case.body | {field: example_body[field] for field in reference_fields}

    def _check_case(self, operation, case):
        if "wait" in (case.query or {}):
            case.query["wait"] = 0
        response = case.call(session=self._session, headers=self._headers, timeout=120)
        if response.status_code < 300:
            self.successful_operations.add(str(operation))
        try:
            case.validate_response(response, checks=CHECKS)
        except FailureGroup as group:
            message = f"{operation}: {group.message} {group.exceptions}"
            self.failures.setdefault(str(operation), message)
