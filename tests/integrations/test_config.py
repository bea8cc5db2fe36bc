"""The `EVALR_CONFIG` file: its entries, their tenants, and its errors."""

import pytest

from app.base.errors import ConfigurationError, InvalidRequest
from app.config import load_config
from tests.harness.servers import build_environment

LOCAL_MODEL = '[models.local]\nmodel = "openai:smol"\nbase_url = "http://127.0.0.1:8080/v1/"\n'


@pytest.fixture
def load_text(tmp_path, monkeypatch):
    """A function that loads a configuration from `text`, with the environment `variables`."""

    def load(text="", **variables):
        monkeypatch.setattr("os.environ", build_environment(**variables))
        (tmp_path / "config.toml").write_text(text)
        return load_config(tmp_path / "config.toml")

    return load


def test_local_model_needs_no_key_and_is_not_sent_the_provider_key(load_text):
    model = load_text(LOCAL_MODEL, OPENAI_API_KEY="sk-real").get_model("default", "local")

    assert (model.url, model.api_key) == ("http://127.0.0.1:8080/v1", "")


def test_other_tenants_can_use_only_the_models_that_list_them(load_text):
    shared_model = LOCAL_MODEL.replace("local", "shared") + 'tenants = ["*"]\n'
    config = load_text(LOCAL_MODEL + shared_model, OPENAI_API_KEY="sk-real")

    direct_model = config.get_model("default", "openai:gpt-5-mini")
    assert (direct_model.url, direct_model.api_key) == ("https://api.openai.com/v1", "sk-real")
    assert "sk-real" not in repr(direct_model) + direct_model.model_dump_json()
    assert config.get_model("acme", "shared").model == "openai:smol"
    for name in ("local", "openai:gpt-5-mini"):
        with pytest.raises(InvalidRequest, match=r"this tenant has shared\."):
            config.get_model("acme", name)
    with pytest.raises(InvalidRequest, match="ANTHROPIC_API_KEY"):
        config.get_model("default", "anthropic:claude-haiku-4-5")


def test_langfuse_variables_configure_the_default_tenant(load_text):
    keys = {"LANGFUSE_PUBLIC_KEY": "pk", "LANGFUSE_SECRET_KEY": "sk"}

    project = load_text(**keys, LANGFUSE_HOST="http://127.0.0.1:3000").langfuse["default"]

    assert (project.base_url, project.public_key) == ("http://127.0.0.1:3000", "pk")
    assert load_text().langfuse == {}
    with pytest.raises(ConfigurationError, match="LANGFUSE_SECRET_KEY"):
        load_text(LANGFUSE_PUBLIC_KEY="pk")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[models.small", "Expected"),
        ('[models]\nmodel = "openai:x"', "heading of its own"),
        ('[model.small]\nmodel = "openai:x"', "model: Extra"),
        ('[models.small]\nmodel = "gpt-5"', "models.small.model: must be openai:NAME"),
        ('[models.small]\nmodel = "openai:x"', "OPENAI_API_KEY"),
        (LOCAL_MODEL + 'api_key_env = "sk-pasted"', "api_key_env: must be the name"),
        (LOCAL_MODEL + 'api_key = "sk-pasted"', "models.local.api_key: Extra"),
        (LOCAL_MODEL + "input_price = 1", "both input_price and output_price"),
        (LOCAL_MODEL.replace("http://", "http://me:sk-pasted@"), "no user"),
        (LOCAL_MODEL.replace("http://", ""), "must start with http"),
        ('[endpoints.app]\nurl = "http://127.0.0.1"\nsecret_env = "SECRET"', "base64"),
    ],
)
def test_invalid_file_raises_a_one_line_error_without_secrets(load_text, text, cause):
    with pytest.raises(ConfigurationError, match=cause) as raised:
        load_text(text, SECRET="a")

    assert "\n" not in str(raised.value)
    assert "sk-pasted" not in str(raised.value)
