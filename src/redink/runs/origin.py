"""The run that a model came from, for commands that take a run or one of its checkpoints. No torch."""

from pathlib import Path
from typing import Any

import yaml

from redink.errors import InputError
from redink.runs.folder import RunFolder


def run_behind(model: str) -> RunFolder | None:
    """None for a Hub name, or for a folder that is no part of a run."""
    path = Path(model).expanduser().resolve()
    if path.parent.name == "checkpoints" and (path.parent.parent / "run.json").is_file():
        path = path.parent.parent
    return RunFolder.open(path) if (path / "run.json").is_file() else None


def saved_recipe(run: RunFolder) -> dict[str, Any]:
    """The keys as the run wrote them. Its data and reward files need not exist any more."""
    try:
        return dict(yaml.safe_load(run.config_file.read_bytes()))
    except (OSError, TypeError, ValueError, yaml.YAMLError):
        raise InputError(f"{run.config_file} is missing or damaged. Restore it from a copy.") from None
