"""Loading the function that a recipe names with `use:`."""

import hashlib
import importlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from redink.errors import InputError, suggest


def load_function(use: Any) -> Callable[..., Any]:
    """`use` is "file.py:name", "package.module:name", or the function itself."""
    if callable(use):
        return use
    place, _, name = str(use).rpartition(":")
    if not place or not name:
        raise InputError(f"`use: {use}` must name a file and a function, such as my_rewards.py:brevity.")
    if place.endswith(".py") and not Path(place).expanduser().is_file():
        raise InputError(f"`use: {use}`: there is no file {place}. Check the path.")
    try:
        module = (
            _import_file(Path(place).expanduser())
            if place.endswith(".py")
            else importlib.import_module(place)
        )
    except (Exception, SystemExit) as error:
        raise InputError(f"`use: {use}`: importing {place} raised {type(error).__name__}: {error}") from error
    function = getattr(module, name, None)
    if not callable(function):
        names = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise InputError(f"`use: {use}`: {place} has no function '{name}'. {suggest(name, names)}")
    return function


def describe_function(use: Any) -> str:
    """How a stored recipe names `use`, so that it loads again from any folder."""
    if not callable(use):
        place, _, name = str(use).rpartition(":")
        return f"{Path(place).expanduser().resolve()}:{name}" if place.endswith(".py") else str(use)
    name = getattr(use, "__qualname__", type(use).__qualname__)
    module = getattr(use, "__module__", "")
    # Importing a script again would run it again, so a function of the main script keeps its module's name.
    if inspect.isfunction(use) and module != "__main__" and "." not in module:
        return f"{inspect.getsourcefile(use) or module}:{name}"
    return f"{module}:{name}"


def _import_file(path: Path) -> ModuleType:
    path = path.resolve()
    # Keyed by content too: rewards from one file share its state, and an edited file loads afresh.
    name = f"redink_user_{hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:16]}"
    if name in sys.modules:
        return sys.modules[name]
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import its neighbours
    try:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module
