"""Finding the installed Coq or Rocq, and starting its programs in the sandbox."""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from redink.config import SandboxConfig
from redink.errors import InputError
from redink.sandbox.program import Program

HOW_TO_INSTALL = (
    "Install Coq 8.15 or newer: `apt install coq libcoq-coquelicot` on Debian or Ubuntu, "
    "or `opam install coq coq-coquelicot`."
)

# Each holds folders or files that the prover must read.
_VARIABLES = (
    *("COQPATH", "COQLIB", "COQCORELIB", "ROCQPATH", "ROCQLIB", "ROCQRUNTIMELIB"),
    *("OCAMLPATH", "OCAMLLIB", "OCAMLFIND_CONF", "CAML_LD_LIBRARY_PATH"),
)
_SYSTEM_FILES = ("/etc/ocamlfind.conf", "/etc/ocamlfind.conf.d", "/usr/local/lib/ocaml", "/usr/share/coq")
# No start-up file, and no OCaml compiler behind `native_compute`.
_FLAGS = ("-q", "-w", "none", "-native-compiler", "no")


def find_ide_server() -> list[str]:
    path = shutil.which("coqidetop.opt") or shutil.which("coqidetop")
    if os.name == "nt":
        raise InputError("redink cannot run the prover on Windows. Use WSL, or set rewards.proof.server.")
    if path is None:
        raise InputError(f"Proofs need a prover, and there is no coqidetop on the PATH. {HOW_TO_INSTALL}")
    return [path]


def find_compiler() -> list[str] | None:
    if path := shutil.which("coqc"):
        return [path]
    return [path, "compile"] if (path := shutil.which("rocq")) else None


def launch(
    program: Sequence[str],
    arguments: Sequence[str],
    sandbox: SandboxConfig,
    files: Mapping[str, str] | None = None,
) -> Program:
    path = Path(program[0]).resolve()
    prefix = path.parent.parent
    # The prover starts in another folder, where a relative path would mean something else.
    places = {
        name: [str(Path(place).resolve()) for place in os.environ[name].split(os.pathsep) if place]
        for name in _VARIABLES
        if os.environ.get(name)
    }
    own = [str(place) for place in (path.parent, prefix / "lib", prefix / "share" / "coq")]
    return Program(
        [str(path), *program[1:], *_FLAGS, *arguments],
        sandbox,
        installed=[*own, *_SYSTEM_FILES, *(place for found in places.values() for place in found)],
        environment={"PATH": str(path.parent)} | {name: os.pathsep.join(v) for name, v in places.items()},
        files=files,
    )
