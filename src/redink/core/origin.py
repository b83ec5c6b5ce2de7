"""The run that a model came from, for commands that take a run or one of its checkpoints. No torch."""

from contextlib import suppress
from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from redink.core.errors import InputError
from redink.core.run_folder import RunFolder

ADAPTER_CONFIG = "adapter_config.json"


def run_behind(model: str) -> RunFolder | None:
    """None for a Hub name, or for a folder that is no part of a run."""
    path = Path(model).expanduser().resolve()
    if path.parent.name == "checkpoints" and (path.parent.parent / "run.json").is_file():
        path = path.parent.parent
    return RunFolder.open(path) if (path / "run.json").is_file() else None


def hub_file(model: str, name: str, *, refresh: bool = True) -> Path | None:
    """None if the Hub model has no such file. Without `refresh`, the commit that was last seen will do."""
    from huggingface_hub import file_exists, hf_hub_download, try_to_load_from_cache

    file = None
    # Offline, the errors are those of whichever HTTP library it uses. A bad name is reported at loading.
    with suppress(Exception):
        file = try_to_load_from_cache(model, name)
        # Asked first, since the download of a file that is not in the cache is retried for long.
        if (refresh or file is None) and file_exists(model, name):
            file = hf_hub_download(model, name)
    return Path(file) if isinstance(file, str) else None


def saved_recipe(run: RunFolder) -> dict[str, Any]:
    """The keys as the run wrote them. Its data and reward files need not exist any more."""
    try:
        return dict(deepcopy(_parsed(run.config_file.read_bytes())))
    except (OSError, TypeError, ValueError, yaml.YAMLError):
        raise InputError(f"{run.config_file} is missing or damaged. Restore it from a copy.") from None


@lru_cache(maxsize=8)  # a command reads a run's recipe several times
def _parsed(content: bytes) -> Any:
    return yaml.safe_load(content)
