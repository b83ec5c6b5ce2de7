import pytest

from redink.model import kernels


@pytest.fixture
def our_kernels(monkeypatch):
    """Also on a processor where they would not be chosen."""
    if kernels.library() is None:
        pytest.skip("needs gcc, on Linux with AVX2")
    monkeypatch.setattr(kernels, "_PREFERRED", True)


@pytest.fixture(params=["our kernels", "PyTorch's"])
def either_kernels(request, monkeypatch):
    if request.param == "our kernels":
        request.getfixturevalue("our_kernels")
    else:
        monkeypatch.setattr(kernels, "_PREFERRED", False)
