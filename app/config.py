"""The `EVALR_CONFIG` file: every model, endpoint and Langfuse project that the service may call.

API callers refer to its entries by name, and never supply a URL.
"""

import hashlib
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from app.base.errors import (
    ConfigurationError,
    InvalidRequest,
    convert_validation_errors,
    summarize_field_errors,
)
from app.base.identifiers import DEFAULT_TENANT
from evalr_connector.signatures import create_signer

PROVIDER_URLS = {
    "openai": "https://api.openai.com/v1",
    "anthropic": "https://api.anthropic.com",
    "typesafe": "https://api.typesafe.ai",
}
LANGFUSE_CLOUD_URL = "https://cloud.langfuse.com"


def _validate_url(url: str) -> str:
    """Return an http(s) base URL without its trailing slash, or raise `ValueError`."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("must start with http:// or https:// and a host")
    if parts.username or parts.query or parts.fragment:
        raise ValueError("must have no user, query or fragment")
    return url.rstrip("/")


def _read_secret(variable: str) -> str:
    """Return the stripped value of the environment variable, or `""` if it is not set."""
    return os.environ.get(variable, "").strip()


def _validate_secret_variable(variable: str) -> str:
    """Return `variable`, or raise `ValueError` unless it is set to printable ASCII."""
    # The messages omit the name, since people paste the secret itself here.
    if not (secret := _read_secret(variable)):
        raise ValueError("must be the name of an environment variable that is set")
    if not (secret.isascii() and secret.isprintable()):
        raise ValueError("names a variable with characters that no key has")
    return variable


Url = Annotated[str, AfterValidator(_validate_url)]
SecretVariable = Annotated[str, AfterValidator(_validate_secret_variable)]
"""The name of an environment variable that holds a secret. No entry holds the secret itself."""


class ConfigEntry(BaseModel):
    """The base of the file's tables: immutable, with no unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Callee(ConfigEntry):
    """The settings that models and endpoints share."""

    name: str
    tenants: tuple[str, ...] = (DEFAULT_TENANT,)
    max_concurrency: int = Field(default=64, ge=1, le=1024)
    timeout: float = Field(default=300, gt=0)

    def allows_tenant(self, tenant: str) -> bool:
        """Return whether `tenant` may call this entry."""
        return tenant in self.tenants or "*" in self.tenants


class ModelConfig(Callee):
    """A `[models.NAME]` entry."""

    model: str
    base_url: Url | None = None
    api_key_env: SecretVariable | None = None
    input_price: float | None = Field(default=None, ge=0)
    output_price: float | None = Field(default=None, ge=0)
    max_input_tokens: int = Field(default=30_000, ge=1)
    max_output_tokens: int = Field(default=4096, ge=1)

    @field_validator("model")
    @classmethod
    def _validate_provider(cls, model: str) -> str:
        """Require `model` to be `PROVIDER:NAME`, with a provider in `PROVIDER_URLS`."""
        provider, _, name = model.partition(":")
        if provider not in PROVIDER_URLS or not name:
            raise ValueError("must be openai:NAME, anthropic:NAME or typesafe:NAME")
        return model

    @model_validator(mode="after")
    def _validate_prices_and_key(self) -> Self:
        """Require both prices or neither, and a value in `key_variable` if there is one."""
        if (self.input_price is None) != (self.output_price is None):
            raise ValueError("needs both input_price and output_price, or neither")
        if self.key_variable and not self.api_key:
            raise ValueError(f"needs a key: set {self.key_variable}, or give api_key_env")
        return self

    @property
    def provider(self) -> str:
        """The part of `model` before the colon."""
        return self.model.partition(":")[0]

    @property
    def model_name(self) -> str:
        """The part of `model` after the colon."""
        return self.model.partition(":")[2]

    @property
    def url(self) -> str:
        """The base URL: the entry's, the provider's variable's, or the provider's default."""
        default_url = (
            os.environ.get(f"{self.provider.upper()}_BASE_URL") or PROVIDER_URLS[self.provider]
        )
        return self.base_url or default_url.rstrip("/")

    @property
    def server(self) -> str | None:
        """A hash that identifies the URL without revealing it, or `None` for the provider's."""
        is_default = self.url == PROVIDER_URLS[self.provider]
        return None if is_default else hashlib.sha256(self.url.encode()).hexdigest()[:12]

    @property
    def key_variable(self) -> str | None:
        """The API key's variable. With a `base_url`, the provider's default key is not used."""
        return self.api_key_env or (None if self.base_url else f"{self.provider.upper()}_API_KEY")

    @property
    def api_key(self) -> str:
        """The API key, or an empty string if the entry needs none."""
        return _read_secret(self.key_variable or "")


class EndpointConfig(Callee):
    """An `[endpoints.NAME]` entry: an application that serves remote judges and candidates."""

    url: Url
    secret_env: SecretVariable

    @field_validator("secret_env")
    @classmethod
    def _validate_signing_secret(cls, variable: str) -> str:
        """Require the environment variable to hold a secret that can sign requests."""
        create_signer(_read_secret(variable))
        return variable

    @property
    def secret(self) -> str:
        """The secret with which requests are signed."""
        return _read_secret(self.secret_env)


class LangfuseConfig(ConfigEntry):
    """A `[langfuse.TENANT]` entry."""

    name: str
    """The tenant."""
    base_url: Url = LANGFUSE_CLOUD_URL
    public_key_env: SecretVariable
    secret_key_env: SecretVariable

    @property
    def public_key(self) -> str:
        """The project's public key."""
        return _read_secret(self.public_key_env)

    @property
    def secret_key(self) -> str:
        """The project's secret key."""
        return _read_secret(self.secret_key_env)


class Config(ConfigEntry):
    """The whole file."""

    models: dict[str, ModelConfig] = {}
    endpoints: dict[str, EndpointConfig] = {}
    langfuse: dict[str, LangfuseConfig] = {}
    """By tenant."""

    @field_validator("models", "endpoints", "langfuse", mode="before")
    @classmethod
    def _add_entry_names(cls, section: Any) -> Any:
        """Copy each entry's key in a TOML section to the entry's `name` field."""
        if not isinstance(section, dict) or not all(
            isinstance(entry, dict) for entry in section.values()
        ):
            raise ValueError("each entry needs a heading of its own, such as [models.small]")
        return {name: {**entry, "name": name} for name, entry in section.items()}

    def get_model(self, tenant: str, name: str, *, field: str = "model") -> ModelConfig:
        """Return the model `name` if `tenant` may call it, or raise `InvalidRequest` for `field`.

        The default tenant may also name a provider's model directly, as `PROVIDER:MODEL`.
        """
        provider, _, model_name = name.partition(":")
        is_direct = provider in PROVIDER_URLS and model_name and name not in self.models
        if not is_direct or tenant != DEFAULT_TENANT:
            return _get_callee("model", self.models, tenant, name, field)
        if not _read_secret(variable := f"{provider.upper()}_API_KEY"):
            raise InvalidRequest.for_field(
                field, f"needs {variable} to be set where the service runs"
            )
        return ModelConfig(name=name, model=name)

    def get_endpoint(self, tenant: str, name: str, *, field: str = "endpoint") -> EndpointConfig:
        """Return the endpoint `name` if `tenant` may call it, or raise `InvalidRequest`."""
        return _get_callee("endpoint", self.endpoints, tenant, name, field)


def _get_callee[T: Callee](
    kind: str, entries: Mapping[str, T], tenant: str, name: str, field: str
) -> T:
    """Return the model or endpoint `name` if `tenant` may call it, or raise `InvalidRequest`."""
    if name in entries and entries[name].allows_tenant(tenant):
        return entries[name]
    names = (
        ", ".join(entry.name for entry in entries.values() if entry.allows_tenant(tenant)) or "none"
    )
    raise InvalidRequest.for_field(
        field,
        f"there is no {kind} `{name}`; this tenant has {names}. "
        f"The operator lists them under [{kind}s] in the EVALR_CONFIG file",
    )


def load_config(path: Path | None) -> Config:
    """Load the file at `path`, if any, and the default tenant's `LANGFUSE_*` variables.

    Raises:
        ConfigurationError: The file is invalid, or names a variable that is not set.
    """
    try:
        sections = tomllib.loads(path.read_text("utf-8-sig")) if path else {}
        config = Config.model_validate(sections)
    except ValidationError as error:
        raise ConfigurationError(
            f"{path}: {summarize_field_errors(convert_validation_errors(error.errors()))}"
        ) from None
    except (OSError, ValueError) as error:
        raise ConfigurationError(f"{path}: {error}") from None
    if DEFAULT_TENANT not in config.langfuse and (project := _read_langfuse_variables()):
        config.langfuse[DEFAULT_TENANT] = project
    return config


def _read_langfuse_variables() -> LangfuseConfig | None:
    """Return the Langfuse project in the `LANGFUSE_*` variables, or `None` if no key is set."""
    public, secret = "LANGFUSE_PUBLIC_KEY", "LANGFUSE_SECRET_KEY"
    if not _read_secret(public) and not _read_secret(secret):
        return None
    url = (
        os.environ.get("LANGFUSE_BASE_URL") or os.environ.get("LANGFUSE_HOST") or LANGFUSE_CLOUD_URL
    )
    try:
        return LangfuseConfig(
            name=DEFAULT_TENANT, base_url=url, public_key_env=public, secret_key_env=secret
        )
    except ValidationError:
        raise ConfigurationError(
            f"set both {public} and {secret}, and LANGFUSE_BASE_URL, if at all, to an http(s) URL"
        ) from None
