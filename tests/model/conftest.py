import pytest
import torch

from redink.model import kernels


@pytest.fixture
def our_kernels():
    if kernels.library(torch.float32) is None:
        pytest.skip("needs gcc, on Linux with AVX2")


@pytest.fixture(params=["our kernels", "PyTorch's"])
def either_kernels(request, monkeypatch):
    if request.param == "our kernels":
        request.getfixturevalue("our_kernels")
    else:
        monkeypatch.setattr(kernels, "CAN_RUN", False)
