"""Digests of the users' code and files that a recipe names, by which runs are told apart. No torch."""

import ast
import hashlib
import inspect
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from importlib.machinery import PathFinder
from pathlib import Path
from types import CellType, CodeType, ModuleType
from typing import Any

from redink.config import Config
from redink.core.plugins import describe_function, load_function, module_at
from redink.core.secrets import mask_known
from redink.runs.stored_recipe import ENV_FUNCTIONS

LIVE = "live-"  # starts the digest of an object in memory, which may also change by being used

# A file that a reward writes, not one that it reads.
_OUTPUT_OPTION = re.compile(r"(^|_)(logs?|out|output|cache|trace|dump)(file|path)?($|_)")
_MAX_DEPTH, _MAX_ITEMS = 8, 10_000
_SCALARS = (bool, int, float, str)
_INSTALLED = [
    Path(__file__).parents[1],
    *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")),
]


def code_digests(config: Config) -> dict[str, str]:
    """By the recipe's key, for each function of the user's that runs."""
    uses: dict[str, tuple[Any, Mapping[str, Any]]] = {
        f"rewards.{name}": (reward.use, reward.model_extra or {})
        for name, reward in config.rewards.items()
        if reward.weight
    }
    uses |= {f"{key}.use": (getattr(config, key).use, {}) for key in ("credit", "advantage", "loss")}
    uses |= {f"tools.{name}": (tool.use, tool.model_extra or {}) for name, tool in config.tools.items()}
    if env := config.env:
        uses |= {f"env.{key}": (getattr(env, key), env.options) for key in ENV_FUNCTIONS}
    digests = {}
    for key, (use, options) in uses.items():
        if use is not None:
            digests[key] = code_digest(use)
            for name, value in options.items():
                if digest := _option_digest(name, value):
                    digests[f"{key}.{name}"] = digest
    return digests


def code_digest(use: Any) -> str:
    """Of a function's file with the local files that it imports, or else of the object itself."""
    place, _, name = describe_function(use).rpartition(":")
    if "<" in name or place == "__main__":  # a script also holds the seed, and the call to train
        function = load_function(use)
        return f"{LIVE}{_digest(_state(function, {}))}-{_digest(_fixed_parts(function))}"
    load_function(use)  # which says what is wrong with a name that does not load
    return _digest([name, *_sources(module_at(place))])


def has_changed(before: str, now: str) -> bool:
    """An object that was passed again may differ only in having been used, so just its own code counts."""
    if not now.startswith(LIVE):
        return before != now
    old, new = (digest.split("-")[2:] for digest in (before, now))
    return bool(old and new) and old != new


def _fixed_parts(function: Any) -> Any:
    """What using a function cannot change: its code, and the plain values that a partial binds."""
    if isinstance(function, partial):
        bound = (*function.args, *function.keywords.values())
        return [
            _fixed_parts(function.func),
            [_state(value, {}) for value in bound if type(value) in _SCALARS],
        ]
    function = inspect.unwrap(function)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return _state(code, {})


def _option_digest(name: str, value: Any) -> str | None:
    """For an option that config.yaml does not show in full."""
    if isinstance(value, str | Path):
        if len(str(value)) > 1000 or _OUTPUT_OPTION.search(name) or not _is_file(value):
            return None
        with Path(value).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    is_shown = value is None or type(value) in (bool, int, float, list, dict, tuple, set, frozenset)
    return None if is_shown else LIVE + _digest(_state(value, {}))


def _is_file(name: str | Path) -> bool:
    try:
        return Path(name).is_file()
    except OSError:  # text too long to be a name
        return False


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode(errors="backslashreplace")).hexdigest()[:16]


def _is_local(file: str | None) -> bool:
    return bool(file) and not any(Path(str(file)).is_relative_to(folder) for folder in _INSTALLED)


def _sources(module: ModuleType) -> list[str]:
    """Syntax trees, so that a new comment changes nothing. Imports inside functions count too."""
    trees: dict[Path, str] = {}
    waiting = [Path(file)] if (file := getattr(module, "__file__", None) or "").endswith(".py") else []
    while waiting:
        if (path := waiting.pop()) not in trees:
            try:
                trees[path], imports = _parsed(path.read_bytes())
            except (OSError, SyntaxError, ValueError):  # an import that is never reached
                continue
            waiting += _imported_files(imports, path)
    return sorted(trees.values())


@lru_cache(maxsize=64)  # a recipe often names several functions of one file
def _parsed(source: bytes) -> tuple[str, tuple[ast.Import | ast.ImportFrom, ...]]:
    tree = ast.parse(source)
    return ast.dump(tree), tuple(n for n in ast.walk(tree) if isinstance(n, ast.Import | ast.ImportFrom))


def _imported_files(imports: Iterable[ast.Import | ast.ImportFrom], path: Path) -> Iterator[Path]:
    for node in imports:
        if isinstance(node, ast.Import):
            names, folders = [alias.name for alias in node.names], sys.path
        else:
            names = [".".join(filter(None, (node.module, alias.name))) for alias in node.names]
            folders = (
                [str(folder) for folder in path.parents[node.level - 1 :][:1]] if node.level else sys.path
            )
        for name in names:
            within = folders
            for part in name.split("."):
                if (spec := PathFinder.find_spec(part, within)) is None:
                    break
                if spec.origin and spec.origin.endswith(".py") and _is_local(spec.origin):
                    yield Path(spec.origin)
                within = list(spec.submodule_search_locations or ())


def _state(value: Any, seen: dict[int, object], depth: int = 0) -> Any:
    """What decides how an object behaves, as far as the user's own code and plain data show it."""
    if value is None or isinstance(value, bool | int | float | bytes | re.Pattern | Path):
        return repr(value)
    if isinstance(value, str):
        return mask_known(value)
    if id(value) in seen or depth > _MAX_DEPTH:
        return None
    seen[id(value)] = value  # held, so that no other object gets its id
    inner = partial(_state, seen=seen, depth=depth + 1)
    if isinstance(value, ModuleType):
        return _sources(value) if _is_local(getattr(value, "__file__", None)) else value.__name__
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, [inner(constant) for constant in value.co_consts]]
    if isinstance(value, dict | list | tuple | set | frozenset):
        items = list(value.items() if isinstance(value, dict) else value)[:_MAX_ITEMS]
        return (
            sorted(map(repr, map(inner, items)))
            if isinstance(value, set | frozenset)
            else [*map(inner, items)]
        )
    if isinstance(value, partial):
        return [inner(part) for part in (value.func, value.args, value.keywords)]
    if inspect.ismethod(value):
        return [inner(value.__func__), inner(value.__self__)]
    if inspect.isfunction(value):
        cells = list(_filled_cells(value.__closure__ or ()))
        names = _global_names(value.__code__) if _is_local(value.__code__.co_filename) else ()
        used = [value.__globals__.get(name) for name in names]
        return [
            inner(part) for part in (value.__code__, value.__defaults__, value.__kwdefaults__, *cells, *used)
        ]
    kind = value if isinstance(value, type) else type(value)
    if kind.__module__ != "__main__" and not _is_local(
        getattr(sys.modules.get(kind.__module__), "__file__", None)
    ):
        return kind.__qualname__
    members = [v for base in kind.__mro__[:-1] for k, v in vars(base).items() if k != "__module__"]
    return [
        inner(member)
        for member in (*members, *(() if value is kind else getattr(value, "__dict__", {}).values()))
    ]


def _filled_cells(cells: Iterable[CellType]) -> Iterator[object]:
    for cell in cells:
        with suppress(ValueError):  # a name that is not bound yet
            yield cell.cell_contents


def _global_names(code: CodeType) -> list[str]:
    nested = (
        name
        for constant in code.co_consts
        if isinstance(constant, CodeType)
        for name in _global_names(constant)
    )
    return [*code.co_names, *nested]
