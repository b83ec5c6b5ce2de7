"""Compiling the C files beside this one, once a machine."""

import ctypes
import functools
import hashlib
import platform
import subprocess
import tempfile
from pathlib import Path

import torch

from redink.caches import cache_folder

_HERE = Path(__file__).parent
# gcc by name: its OpenMP is the one that PyTorch has loaded, so both use the same threads.
_COMMAND = ("gcc", "-O3", "-mfma", "-fno-trapping-math", "-fopenmp", "-shared", "-fPIC")
_FLAGS = {
    "AVX2": ("-mavx2",),
    "AVX512": ("-mavx512f", "-mavx512vl", "-mavx512dq", "-mprefer-vector-width=512"),
}
VECTORS = torch.backends.cpu.get_cpu_capability() if platform.system() == "Linux" else ""
CAN_RUN = VECTORS in _FLAGS


@functools.cache
def library() -> ctypes.CDLL | None:
    """None where the kernels cannot run, or cannot be built."""
    if VECTORS not in _FLAGS:
        return None
    command = (*_COMMAND, *_FLAGS[VECTORS])
    sources = sorted(_HERE.glob("*.[ch]"))
    built_from = (command, platform.libc_ver(), [source.read_bytes() for source in sources])
    path = cache_folder("kernels") / f"{hashlib.sha256(repr(built_from).encode()).hexdigest()[:16]}.so"
    try:
        return ctypes.CDLL(str(path))
    except OSError:  # missing or damaged
        pass
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            built = Path(folder, path.name)
            files = [source for source in sources if source.suffix == ".c"]
            subprocess.run([*command, *files, "-o", built], check=True, capture_output=True)
            built.replace(path)  # whole or not at all, for processes that start together
        return ctypes.CDLL(str(path))
    except (OSError, subprocess.CalledProcessError):
        return None
