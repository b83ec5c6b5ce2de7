"""Trying a kernel against its plain twin before its first use, on the device that will run it."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from redink.backends.cudnn import without_cudnn_attention
from redink.backends.devices import is_tf32_on
from redink.core.errors import RedinkError
from redink.core.resources import is_out_of_memory
from redink.core.terminal import note

Random = Callable[..., Tensor]  # (*shape, dtype) -> normal values on the device


class Trial(NamedTuple):
    """Both functions are called with their own copy of `inputs`, and return a tensor or several.

    Gradients are compared for the inputs that require one. A function that writes to an input returns it too.
    """

    kernel: Callable[..., Any]
    plain: Callable[..., Any]
    inputs: Sequence[Any]
    tolerance: float | None = None  # of the relative error; by default, what the inputs' type calls for


class SelfChecks:
    """Each process decides alone and meets no other, so a kernel and its twin must hold no collective."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._passed: set[tuple[str, Hashable]] = set()
        self.failures: dict[str, str] = {}  # why each kernel gave way

    def passes(self, name: str, variant: Hashable, make_trial: Callable[[Random], Trial]) -> bool:
        """Whether to use the kernel. It is tried once for each `variant`: its types, sizes and options.

        After a failure no more are tried. Those that passed stay, or a recomputed layer would differ.
        """
        if (name, variant) in self._passed:
            return True
        if name in self.failures:
            return False
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return False  # a graph cannot hold the comparison
        if failure := self._try(make_trial):
            self._report(name, failure)
            return False
        self._passed.add((name, variant))
        return True

    def give_way(self, name: str, failure: str) -> None:
        """In every variant, for a kernel that has failed in use."""
        self._passed = {passed for passed in self._passed if passed[0] != name}
        self._report(name, failure)

    def _report(self, name: str, failure: str) -> None:
        if not _is_usable(self._device):
            raise RedinkError(
                f"The {name} kernel {failure}, and {self._device} takes no more work from this process. "
                "Run again with fast=false."
            )
        self.failures[name] = failure
        # Not through the run's first process, since another may be the only one to fail.
        note(f"On {self._device}, plain PyTorch takes over from the {name} kernel, which {failure}.")

    def _try(self, make_trial: Callable[[Random], Trial]) -> str | None:
        generator = torch.Generator().manual_seed(0)  # the run's own randomness stays as it is

        def random(*shape: int, dtype: torch.dtype) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.float32).to(self._device, dtype)

        try:
            with _isolated(self._device):
                trial = make_trial(random)
                return _difference(trial, _results(trial.kernel, trial), _results(trial.plain, trial))
        except Exception as error:  # compilers and drivers fail in any way
            if is_out_of_memory(error):  # says nothing of the kernel
                raise
            return f"failed to build or run ({type(error).__name__}: {_cause(error):.120})"


def _cause(error: Exception) -> str:
    """Triton's compiler begins with the place, and PyTorch ends with advice on debugging."""
    lines = str(error).strip().splitlines() or [""]
    return lines[-1 if lines[0].startswith("at ") else 0].strip()


def _is_usable(device: torch.device) -> bool:
    """After an illegal access every CUDA call fails, so no twin could take over."""
    try:
        with _isolated(device):
            torch.ones((), device=device).item()
    except RuntimeError:
        return False
    return True


@contextmanager
def _isolated(device: torch.device) -> Iterator[None]:
    """A first use may come in the middle of anything, such as a layer that will be recomputed."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved))
        stack.enter_context(without_cudnn_attention())
        if device.type == "cuda" and (mode := torch.cuda.get_sync_debug_mode()):
            stack.callback(torch.cuda.set_sync_debug_mode, mode)
            torch.cuda.set_sync_debug_mode(0)
        yield


def _results(function: Callable[..., Any], trial: Trial) -> dict[str, Tensor]:
    inputs = [
        x.detach().clone().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x
        for x in trial.inputs
    ]
    returned = function(*inputs)
    outputs = [returned] if isinstance(returned, Tensor) else [y for y in returned if y is not None]
    results = {f"result {number}": y.detach() for number, y in enumerate(outputs, 1)}
    if leaves := [x for x in inputs if isinstance(x, Tensor) and x.requires_grad]:
        generator = torch.Generator().manual_seed(1)
        directions = [torch.randn(y.shape, generator=generator).to(y) for y in outputs]
        used = [index for index, y in enumerate(outputs) if y.requires_grad]
        grads = torch.autograd.grad([outputs[i] for i in used], leaves, [directions[i] for i in used])
        results |= {f"gradient {number}": grad for number, grad in enumerate(grads, 1)}
    return results


def _difference(trial: Trial, got: dict[str, Tensor], expected: dict[str, Tensor]) -> str | None:
    if [(y.shape, y.dtype) for y in got.values()] != [(y.shape, y.dtype) for y in expected.values()]:
        return "gave results of another shape or type"
    is_coarse = any(isinstance(x, Tensor) and x.dtype == torch.bfloat16 for x in trial.inputs)
    is_coarse |= is_tf32_on()  # which rounds the twin's products
    tolerance = trial.tolerance or (2e-2 if is_coarse else 1e-4)
    for what, plain in expected.items():
        own = got[what]
        if own.equal(plain):
            continue
        error = float((own.float() - plain.float()).norm() / plain.float().norm())
        if not (plain.is_floating_point() and error <= tolerance):
            return f"differed from it by {error:.1e} in {what}"
    return None
