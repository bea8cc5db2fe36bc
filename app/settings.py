"""The operator's settings, read from `EVALR_*` variables."""

import os
import re
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Literal

from platformdirs import user_data_path
from pydantic import Field, FilePath, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from app.base.errors import ConfigurationError
from app.db.urls import normalize_database_url


def _get_default_data_directory() -> Path:
    """Return `/var/lib/evalr-server` for root, and otherwise the user's data directory."""
    return Path("/var/lib/evalr-server") if os.geteuid() == 0 else user_data_path("evalr-server")


class Settings(BaseSettings):
    """One field for each `EVALR_*` variable. docs/operations.md describes them."""

    model_config = SettingsConfigDict(env_prefix="EVALR_", env_ignore_empty=True)

    database_url: SecretStr | None = None
    data_dir: Path = Field(default_factory=_get_default_data_directory)
    api_key: SecretStr | None = None
    config: FilePath | None = None
    pool_size: int = Field(default=10, ge=4)
    cors_origins: Annotated[list[str], NoDecode] = []
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    lease_duration: float = Field(default=6, ge=1, le=3600)
    """Seconds after a worker's last heartbeat before another worker takes over its work."""
    poll_interval: float = Field(default=1, ge=0.01, le=4)
    """Seconds between checks for work whose notification was lost."""
    database_timeout: float = Field(default=10, ge=1, le=3600)
    """Seconds without a response after which Postgres counts as unreachable."""

    @field_validator("database_url")
    @classmethod
    def _normalize_database_url(cls, url: SecretStr | None) -> SecretStr | None:
        return url and SecretStr(normalize_database_url(url.get_secret_value()))

    @field_validator("api_key")
    @classmethod
    def _validate_api_key(cls, key: SecretStr | None) -> SecretStr | None:
        """Require `EVALR_API_KEY`, if it is set, to be printable ASCII without inner spaces."""
        if key and not re.fullmatch(r"\s*[!-~]+\s*", key.get_secret_value()):
            raise ValueError("must be ASCII, without spaces")
        return key

    @field_validator("cors_origins", mode="before")
    @classmethod
    def _split_origins(cls, origins: object) -> object:
        """Split a string of CORS origins at commas and whitespace."""
        return origins.replace(",", " ").split() if isinstance(origins, str) else origins

    @field_validator("log_level", mode="before")
    @classmethod
    def _lowercase_log_level(cls, level: str) -> str:
        return level.lower()


def read_settings() -> Settings:
    """Read the settings, or raise `ConfigurationError` for an invalid or misspelled variable."""
    _reject_misspelled_variables()
    try:
        return Settings()
    except ValidationError as error:
        first_error = error.errors()[0]
        cause = first_error["msg"].removeprefix("Value error, ")
        raise ConfigurationError(f"EVALR_{str(first_error['loc'][0]).upper()}: {cause}") from None


def _reject_misspelled_variables() -> None:
    """Raise `ConfigurationError` for an `EVALR_*` variable whose name is close to a setting's.

    Other unknown names are accepted, since clients and Kubernetes use `EVALR_` variables too.
    """
    setting_names = tuple(name.upper() for name in Settings.model_fields)
    for variable in os.environ:
        suffix = variable.removeprefix("EVALR_")
        if suffix == variable or suffix.startswith(setting_names):
            continue
        if matches := get_close_matches(suffix, setting_names, n=1, cutoff=0.85):
            raise ConfigurationError(
                f"{variable}: is not a setting; did you mean EVALR_{matches[0]}?"
            )
