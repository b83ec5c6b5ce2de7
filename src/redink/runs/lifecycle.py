"""Starting a run's folder, owning it, and winding it back to a checkpoint."""

import importlib.metadata
import itertools
import os
import platform
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from redink.config import Config, EnvConfig
from redink.errors import InputError
from redink.plugins import describe_function
from redink.runs.files import write_json, write_lines, write_text, writing
from redink.runs.folder import FORMAT, RunFolder, resolve_model, step_of

ENV_FUNCTIONS = ("use", "render", "parse")
_PACKAGES = ("redink", "torch", "transformers", "peft")


def refuse_if_taken(run: RunFolder) -> None:
    if run.info_file.exists():
        raise InputError(
            f"{run.path} already holds a run. Set out= to a new folder, or continue that run with: "
            f"redink train --resume {shlex.quote(str(run.path))}"
        )
    ours = (path for path in vars(run).values() if path != run.path)
    if taken := next((path for path in ours if path.exists()), None):
        raise InputError(f"{taken} is in the way of the run's own files. Set out= to a new folder.")
    nearest = next(path for path in (run.path, *run.path.absolute().parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(f"{nearest} is not a folder that you can write to. Set out= to one that is.")


def new_folder(name: str) -> Path:
    """Made at once, so that runs started in the same second do not meet."""
    stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
    for number in itertools.count(1):
        path = Path("runs") / (stem if number == 1 else f"{stem}-{number}")
        with writing(path):
            path.parent.mkdir(exist_ok=True)
            try:
                path.mkdir()
            except FileExistsError:
                continue
        return path
    raise AssertionError


@contextmanager
def owning(run: RunFolder) -> Iterator[None]:
    """The system frees the lock when its process ends, however that happens."""
    lock = FileLock(run.path / ".lock")
    with writing(run.path):
        run.path.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise InputError(f"Another process is training in {run.path}. Stop it first, or wait.") from None
    try:
        yield
    finally:
        lock.release()


def create(run: RunFolder, config: Config, identity: dict[str, str], device: str) -> None:
    refuse_if_taken(run)
    info = {
        "format": FORMAT,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "packages": {"python": platform.python_version()}
        | {p: importlib.metadata.version(p) for p in _PACKAGES},
        "hardware": {"system": platform.platform(), "cores": os.cpu_count(), "device": device},
        **identity,
    }
    write_config(run, config)
    try:
        write_json(run.info_file, info)
    except BaseException:
        run.config_file.unlink()  # alone it is no run, and would be in the way of the next try
        raise
    rewind(run, 0)


def write_config(run: RunFolder, config: Config) -> None:
    values = config.model_dump() | {"model": resolve_model(config.model), "out": str(run.path.resolve())}
    values = storable(values) | {"env": config.env and storable_env(config.env)}
    write_text(run.config_file, yaml.safe_dump(values, sort_keys=False, allow_unicode=True))


def storable_env(env: EnvConfig) -> dict[str, Any]:
    functions = {key: storable(getattr(env, key), "use") for key in ENV_FUNCTIONS}
    return storable(env.model_dump()) | functions


def storable(value: Any, key: str = "") -> Any:
    """Plain YAML that means the same from any working folder."""
    if key == "use" and value is not None:
        return describe_function(value)
    if isinstance(value, dict):
        return {k: v if k == "where" else storable(v, k) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [storable(item, key) for item in value]
    if key in ("source", "file") and value not in (None, "auto") and os.path.exists(value):  # noqa: PTH110
        return str(Path(value).resolve())
    return value if value is None or type(value) in (bool, int, float, str) else str(value)


def rewind(run: RunFolder, step: int) -> None:
    """Remove what was written after the checkpoint of `step`. Those steps are about to be made again."""
    with writing(run.path):
        for folder in (run.episodes, run.evaluations, run.checkpoints):
            folder.mkdir(exist_ok=True)
        run.summary_file.unlink(missing_ok=True)
        for path in (*run.episodes.glob("step-*.jsonl"), *run.evaluations.glob("*-*.jsonl")):
            if path.stem.rpartition("-")[2].isdigit() and step_of(path) > step:
                path.unlink()
        for path in run.path.glob("*/.*.partial"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    write_lines(run.metrics_file, [line for line in run.metrics() if line["step"] <= step])
    write_lines(run.alerts_file, [line for line in run.alerts() if line["step"] <= step])
