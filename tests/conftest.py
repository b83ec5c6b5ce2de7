import gc
import importlib.metadata
import os
import shutil
import signal
import sys
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

# Tiny models gain nothing from more threads, and lose much when the machine is busy.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # for the tests that ask for more
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("HF_DEACTIVATE_ASYNC_LOAD", "1")

STARTUP = str(Path(__file__).with_name("startup"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [STARTUP, os.environ.get("PYTHONPATH")]))
if sys.modules.get("bitsandbytes", True) is None:  # pytest's workers start that way too
    del sys.modules["bitsandbytes"]

# Each run asks for several, and each answer takes a search of site-packages.
importlib.metadata.version = cache(importlib.metadata.version)

# Triton reads this on import. Its interpreter runs the GPU's kernels on a CPU.
if not os.environ.get("REDINK_TEST_DEVICE", "").startswith("cuda"):
    os.environ.setdefault("TRITON_INTERPRET", "1")

# A shell starts its background jobs with Ctrl-C ignored, and the tests of Ctrl-C need it to arrive.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
LONGEST_FILES = ["parallel/test_processes.py", "runs/test_resume.py", "parallel/test_cluster.py"]


@pytest.fixture(scope="session")
def shared_data():
    """The folder of public data sets beside the checkout."""
    if not SHARED_DATA.is_dir():
        pytest.skip("needs the public data sets in ../shared/data")
    return SHARED_DATA


@pytest.fixture(scope="session")
def coq():
    if not (shutil.which("coqc") and (shutil.which("coqidetop.opt") or shutil.which("coqidetop"))):
        pytest.skip("needs Coq: apt install coq libcoq-coquelicot")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random chat model."""
    from tiny import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture
def our_kernels():
    import torch

    from redink.backends.cpu import kernels

    if not kernels.is_built(torch.float32):
        pytest.skip("needs gcc, on Linux with AVX2")


@pytest.fixture(params=["our kernels", "PyTorch's"])
def either_kernels(request, monkeypatch):
    if request.param == "our kernels":
        request.getfixturevalue("our_kernels")
    else:
        monkeypatch.setattr("redink.backends.cpu.kernels.CAN_RUN", False)


@pytest.fixture
def cuda_backend(monkeypatch):
    """Every model takes the CUDA back end, on a CPU too. No kernel may give way to its twin."""
    import triton_kernels

    from redink import backends
    from redink.backends.cuda.backend import CudaBackend

    backend = CudaBackend(triton_kernels.DEVICE)
    monkeypatch.setitem(backends._BY_DEVICE_TYPE, backend.device.type, lambda device: backend)
    yield backend
    assert not backend.checks.failures


@pytest.fixture(scope="session", autouse=True)
def _no_waiting_for_the_disk():
    """That shows only after a power cut. The processes that tests start and kill still wait."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)  # which refuses a bad descriptor too
        yield


@pytest.fixture(scope="module", autouse=True)
def _survivors_frozen():
    """Libraries go on being imported, and each full collection would walk them all."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the libraries make on import lives for good, so the garbage collector need not walk it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


def pytest_collection_modifyitems(items):
    """Workers take files in this order, so none is left alone with a long one at the end."""
    ranks = {Path(__file__).parent / name: rank for rank, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: ranks.get(item.path, len(ranks)))


def pytest_unconfigure():
    gc.freeze()  # spares the collections at exit


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI everything is installed, so a skip would hide a test that never ran."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"skipped in CI: {report.longrepr[-1]}"
    return report
