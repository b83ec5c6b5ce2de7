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
    if "<" in name:
        raise InputError(
            f"`use: {use}` was a lambda, an inner function or an object, which cannot be loaded by name. "
            "Define it at the top of a file, and set `use` to FILE.py:FUNCTION."
        )
    if place.endswith(".py") and not Path(place).expanduser().is_file():
        raise InputError(f"`use: {use}`: there is no file {place}. Check the path.")
    try:
        module = (
            _import_file(Path(place).expanduser())
            if place.endswith(".py")
            else importlib.import_module(place)
        )
    except (Exception, SystemExit) as error:
        hint = f". For the file here, write {place}.py:{name}" if Path(f"{place}.py").is_file() else ""
        raise InputError(
            f"`use: {use}`: importing {place} raised {type(error).__name__}: {error}{hint}"
        ) from error
    function: Any = module
    for part in name.split("."):
        function = getattr(function, part, None)
    if not callable(function):
        names = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        hint = suggest(name, names) if names else "It defines none."
        if place == "__main__":
            hint = "It was part of the script that started the run. Set `use` to FILE.py:FUNCTION."
        raise InputError(f"`use: {use}`: {place} has no function '{name}'. {hint}")
    return function


def describe_function(use: Any) -> str:
    """How a stored recipe names `use`, so that it loads again from any folder."""
    if not callable(use):
        place, _, name = str(use).rpartition(":")
        return f"{Path(place).expanduser().resolve()}:{name}" if place.endswith(".py") else str(use)
    # An object's settings are not in its class's name, so its description must not load.
    name = getattr(use, "__qualname__", "")
    if not name or inspect.ismethod(use):
        name = f"<{type(use).__qualname__} object>"
    module = getattr(use, "__module__", None) or type(use).__module__
    # Importing a script again would run it again, so a function of the main script keeps its module's name.
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    if module != "__main__" and "." not in module and file.endswith(".py") and Path(file).stem != "__init__":
        return f"{Path(file).resolve()}:{name}"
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
