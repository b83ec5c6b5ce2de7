"""Loading the function that a recipe names with `use:`."""

import ast
import functools
import importlib
import inspect
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from redink.core import secrets
from redink.core.errors import InputError, suggest
from redink.core.user_files import import_file, is_user_file


def load_function(use: Any) -> Callable[..., Any]:
    """`use` is "file.py:name", "package.module:name", or the function itself."""
    if callable(use):
        _remember_keys(sys.modules.get(getattr(use, "__module__", None) or ""))
        return use
    place, _, name = str(use).rpartition(":")
    if not place or not name:
        raise InputError(f"`use: {use}` must name a file and a function, such as my_rewards.py:brevity.")
    if "<" in name:
        raise InputError(
            f"`use: {use}` was given from Python as a lambda, a wrapper, an object or a function with "
            "changed settings, which cannot be loaded by name. Pass it to redink.train again, or define it "
            "at the top of a file and set `use` to FILE.py:FUNCTION."
        )
    if place.endswith(".py") and not Path(place).expanduser().is_file():
        raise InputError(f"`use: {use}`: there is no file {place}. Check the path.")
    try:
        module = module_at(place)
    except (Exception, SystemExit) as error:
        hint = f". For the file here, write {place}.py:{name}" if Path(f"{place}.py").is_file() else ""
        raise InputError(
            f"`use: {use}`: importing {place} raised {type(error).__name__}: {error}{hint}"
        ) from error
    _remember_keys(module)
    function = _attribute(module, name)
    if not callable(function):
        names = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        hint = suggest(name, names) if names else "It defines none."
        if place == "__main__":
            hint = "It was part of the script that started the run. Pass it again, or name FILE.py:FUNCTION."
        raise InputError(f"`use: {use}`: {place} has no function '{name}'. {hint}")
    return function


def module_at(place: str) -> ModuleType:
    return import_file(Path(place).expanduser()) if place.endswith(".py") else importlib.import_module(place)


def _remember_keys(module: ModuleType | None) -> None:
    """A key that is written in a reward's file turns up in its exceptions like any other."""
    if module is None:
        return
    folder = _folder_of(module)
    neighbours = (m for m in vars(module).values() if type(m) is ModuleType and _folder_of(m) == folder)
    for each in (module, *(neighbours if folder else ())):
        secrets.remember({name: value for name, value in vars(each).items() if _is_setting(value)})


def _folder_of(module: ModuleType) -> Path | None:
    return Path(file).parent if (file := vars(module).get("__file__")) else None


def _is_setting(value: object) -> bool:
    """Text, or a few texts such as headers, but no table of data."""
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return len(items) <= 32 and not any(isinstance(item, dict | list | tuple) for item in items)
    return type(value) is str


def describe_function(use: Any) -> str:
    """How a stored recipe names `use`. The name loads, from any folder, only if it would give the same."""
    if not callable(use):
        place, _, name = str(use).rpartition(":")
        return f"{Path(place).expanduser().resolve()}:{name}" if place.endswith(".py") else str(use)
    place = getattr(use, "__module__", None) or type(use).__module__
    name = getattr(use, "__qualname__", "")
    if not name or inspect.ismethod(use):
        name = f"<{type(use).__qualname__} object>"
    elif "<" not in name and not _is_found_again(use, sys.modules.get(place), name):
        name = f"<changed {name}>"
    # Importing a script again would run it again, so a function of the main script keeps its module's name.
    file = getattr(sys.modules.get(place), "__file__", None) or ""
    is_lone_file = "." not in place and file.endswith(".py") and Path(file).stem != "__init__"
    if place != "__main__" and (is_lone_file or is_user_file(place)):
        return f"{Path(file).resolve()}:{name}"
    return f"{place}:{name}"


def _is_found_again(function: Any, module: ModuleType | None, name: str) -> bool:
    """Not so for a wrapper that took another function's name, or once a setting of its file is changed."""
    if module is None or _attribute(module, name) is not function:
        return False
    if module.__name__ == "__main__":  # whose settings the script will make again
        return True
    try:
        settings = _settings_in(inspect.getsource(module))
    except (OSError, TypeError, SyntaxError):
        return True
    return all(
        type(now := getattr(module, key, value)) is type(value) and now == value for key, value in settings
    )


@functools.lru_cache(maxsize=16)  # a run asks several times for each function
def _settings_in(source: str) -> tuple[tuple[str, Any], ...]:
    tree = ast.parse(source)
    bound = Counter(n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
    counters = {
        n.target.id for n in ast.walk(tree) if isinstance(n, ast.AugAssign) and isinstance(n.target, ast.Name)
    }
    set_by_calls = {name for n in ast.walk(tree) if isinstance(n, ast.Global) for name in n.names} - counters
    settings = []
    for node in tree.body:
        match node:
            case ast.Assign([ast.Name(key)], ast.Constant(value)) | ast.AnnAssign(
                ast.Name(key), _, ast.Constant(value)
            ) if bound[key] == 1 or (key in set_by_calls and value is not None):
                settings.append((key, value))
    return tuple(settings)


def _attribute(module: ModuleType, name: str) -> Any:
    found: Any = module
    for part in name.split("."):
        found = getattr(found, part, None)
    return found
