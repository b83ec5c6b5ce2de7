"""What a command may read: the system's programs, and the installations of those that it names.

An installation in the home folder is opened by its parts, never by the folder around them.
"""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from redink.sandbox import project

_PARTS = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share")
_SYSTEM = (
    *(f"{prefix}/{part}" for prefix in ("", "/usr", "/usr/local") for part in _PARTS),
    *("/nix/store", "/etc/ld.so.cache", "/etc/localtime", "/etc/ssl/openssl.cnf", "/etc/alternatives"),
    *("/proc/cpuinfo", "/proc/meminfo", "/proc/stat", "/sys/devices/system/cpu"),
)
_SYSTEM_PATH = ("/usr/local/bin", "/usr/bin", "/bin")
_SETTINGS = ("java-*", "python3*", "perl", "php", "R")  # in /etc
# Of a venv, conda's compilers and OpenSSL, a JDK and Go.
_OTHER_PARTS = (
    "pyvenv.cfg",
    "*-linux-gnu",
    "ssl/openssl.cnf",
    "conf/security",
    "conf/*.properties",
    "release",
)
_GO = ("pkg", "src", "go.env", "VERSION")
_VERSION_MANAGER = ("bin", "shims", "libexec", "plugins", "versions", "version", "installs", "*env.d")
_OF_A_PROJECT = (".git", "pyproject.toml", "package.json", "Cargo.toml", "Makefile", ".env")
_REDINK = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Toolchain:
    readable: list[str]
    listable: list[str]
    environment: dict[str, str]


def find_toolchain(programs: Iterable[str], paths: Iterable[str] = ()) -> Toolchain:
    """`programs` are names on the PATH, or absolute paths. Those that are not found are passed over."""
    search = [folder for folder in os.get_exec_path() if Path(folder).is_absolute()]
    opened = {*map(Path, (*_SYSTEM, *paths)), *_matching(Path("/etc"), _SETTINGS)}
    environment: dict[str, str] = {}
    seen: set[Path] = set()
    waiting = [*programs, "cc"]  # which other compilers link with
    while waiting:
        found = shutil.which(waiting.pop(), path=os.pathsep.join(search))
        if not found or (program := Path(found)) in seen or not program.is_absolute():
            continue
        seen.add(program)
        waiting += _started_by(program)
        opened |= {program, *_installation(program), *_installation(program.resolve())}
        if (rustup := program.with_name("rustup")).exists() and rustup.samefile(program):
            home = Path(os.environ.get("RUSTUP_HOME") or Path.home() / ".rustup")
            opened |= {home / "toolchains", home / "settings.toml"}
            environment["RUSTUP_HOME"] = str(home)
    environment |= {
        name: os.environ[name] for name in ("RUSTUP_TOOLCHAIN", "PYENV_VERSION") if name in os.environ
    }
    folders = [folder for folder in search if Path(folder) in opened | {program.parent for program in seen}]
    environment["PATH"] = os.pathsep.join(dict.fromkeys([*folders, *_SYSTEM_PATH]))
    readable = {str(path.resolve()) for path in opened if os.path.exists(path)}
    listable: list[str] = []
    for hidden in (str(_REDINK), *project.task_files()):
        if not readable.isdisjoint(map(str, (Path(hidden), *Path(hidden).parents))):
            from redink.sandbox.landlock import without  # it loads on Linux only

            rest, above = without(hidden, readable)
            readable, listable = set(rest), listable + above
    return Toolchain(sorted(readable), listable, environment)


def _matching(folder: Path, patterns: Iterable[str]) -> Iterator[Path]:
    return (path for pattern in patterns for path in folder.glob(pattern))


def _started_by(program: Path) -> list[str]:
    """The target of a link, or the interpreter of a script."""
    if program.is_symlink():
        return [os.path.normpath(program.parent.resolve() / program.readlink())]
    try:
        with program.open("rb") as file:
            line = re.match(rb"#!(.*)", file.read(256))
    except OSError:
        return []
    return os.fsdecode(line[1]).split() if line else []


def _installation(program: Path) -> Iterable[Path]:
    if "node_modules" in program.parts:
        return [Path(*program.parts[: program.parts.index("node_modules") + 1])]
    prefix, home = program.parent.parent, Path.home()
    if home.is_relative_to(prefix) or prefix == home / ".local":  # other programs keep their data in these
        return []
    if program.parent.name == "shims":  # pyenv's, and those of its kind
        return _matching(prefix, _VERSION_MANAGER)
    is_environment = any(_matching(prefix, ("pyvenv.cfg", "conda-meta")))
    is_project = Path.cwd().is_relative_to(prefix) or any(_matching(prefix, _OF_A_PROJECT))
    if program.parent.name != "bin" or (is_project and not is_environment):
        return []
    return _matching(prefix, (*_PARTS, *_OTHER_PARTS, *(_GO if (prefix / "pkg/tool").is_dir() else ())))
