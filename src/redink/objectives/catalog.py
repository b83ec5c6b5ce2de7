"""Finding the objective that a recipe's `algorithm` names."""

import importlib
import importlib.metadata
import pkgutil
from functools import cache

from redink.core.errors import InputError, suggest
from redink.core.plugins import module_at
from redink.objectives import algorithms
from redink.objectives.objective import Objective

ENTRY_POINT_GROUP = "redink.objectives"


def built_in_objective(name: str) -> Objective | None:
    """None for any other name, so that reading a recipe or a stored run executes no code of a user's."""
    if name not in _built_in_names():
        return None
    module = importlib.import_module(f"{algorithms.__name__}.{name.replace('-', '_')}")
    if not isinstance(found := getattr(module, "OBJECTIVE", None), Objective):
        raise InputError(f"{module.__file__} must define OBJECTIVE = Objective(...)")
    return found


def load_objective(name: str) -> Objective:
    """A built-in one, an installed package's, "FILE.py:NAME" or "module:NAME"."""
    if found := built_in_objective(name):
        return found
    check_name(name)
    place, _, attribute = (name if ":" in name else _installed()[name]).rpartition(":")
    try:
        found = getattr(module_at(place), attribute, None)
    except (Exception, SystemExit) as error:
        raise InputError(
            f"`algorithm: {name}`: importing {place} raised {type(error).__name__}: {error}"
        ) from error
    if not isinstance(found, Objective):
        raise InputError(f"`algorithm: {name}`: {place} has no Objective named '{attribute}'.")
    return found


def check_name(name: str) -> None:
    if ":" not in name and name not in _built_in_names() and name not in _installed():
        names = [*_built_in_names(), *_installed()]
        # By difflib alone, "gpro" is as near to "gspo" as to "grpo".
        hint = suggest(name, [known for known in names if sorted(known) == sorted(name)] or names)
        raise InputError(f"There is no algorithm '{name:.80}'. {hint} For your own, write FILE.py:NAME")


def _built_in_names() -> list[str]:
    return [*_names_in(*algorithms.__path__), "dr_grpo"]  # as other trainers spell it


@cache
def _names_in(*folders: str) -> tuple[str, ...]:
    return tuple(module.name.replace("_", "-") for module in pkgutil.iter_modules(folders))


def _installed() -> dict[str, str]:
    return {entry.name: entry.value for entry in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)}
