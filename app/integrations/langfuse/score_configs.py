"""Creates score configs in a Langfuse project, through evalr's store."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from evalr.core import ScoreConfig

from app.integrations.langfuse.errors import LangfuseError, translate_sdk_errors

if TYPE_CHECKING:
    from langfuse import Langfuse


async def create_missing_configs(client: Langfuse, configs: Iterable[ScoreConfig]) -> list[str]:
    """Create each config whose name the project lacks, and return the names of the invalid ones.

    An invalid config does not prevent the creation of the others.

    Raises:
        LangfuseError: A request failed for a reason other than an invalid config.
    """
    from evalr.langfuse import LangfuseScoreConfigStore

    store = LangfuseScoreConfigStore(client)
    invalid_names: list[str] = []
    with translate_sdk_errors():
        existing_names = await store.names()
        for name, config in {config.name: config for config in configs}.items():
            if name in existing_names:
                continue
            try:
                await store.create(config)
            except ValueError:
                invalid_names.append(name)
            except LangfuseError as error:
                if error.status != 400:
                    raise
                invalid_names.append(name)
    return invalid_names
