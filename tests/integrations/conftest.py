"""Fixtures for the tests of requests to models."""

import tomllib

import pytest

from app.config import Config
from app.integrations import transport
from app.integrations.meter import open_meter
from app.service import open_service
from app.settings import Settings
from tests.stubs.models import API_KEY


@pytest.fixture
def build_model(stub, monkeypatch):
    """A function that returns the configuration of a stub model, with short retry delays."""
    monkeypatch.setenv("STUB_KEY", API_KEY)
    monkeypatch.setattr(transport, "INITIAL_DELAY_SECONDS", 0.001)

    def build(provider="openai", **settings):
        sections = tomllib.loads(stub.build_config("small", provider, **settings))
        return Config.model_validate(sections).models["small"]

    return build


@pytest.fixture
async def meter(postgres):
    """An open meter without a budget."""
    async with open_service(Settings(), postgres) as service:
        with open_meter(service) as meter:
            yield meter
