"""What a GPU meets and a CPU does not: autocast by default, TF32, unlike cards, and memory that is full."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.exc import TorchDynamoException
from toy import disturb, make_policy
from triton_kernels import DEVICE

from redink import RedinkError, backends
from redink.backends import Backend, devices
from redink.backends.cuda import tree_attention as flex
from redink.backends.cuda.backend import CudaBackend
from redink.backends.cuda.self_check import SelfChecks, Trial
from redink.backends.masks import AttentionOptions
from redink.learn.parity import check_gap
from redink.model.packing import Tree
from redink.model.scoring import Text
from redink.recipes import load_recipe


@pytest.mark.parametrize("kind", [Backend, CudaBackend])
@pytest.mark.parametrize(
    ("override", "trains"), [("lora.options.bias=all", ()), ("lora=null", ("model.embed_tokens.weight",))]
)
def test_frozen_layers_in_float32_pass_a_gradient_back_under_autocast(
    tiny_model, monkeypatch, kind, override, trains
):
    backend, gradients = kind(DEVICE), []
    monkeypatch.setattr(backend, "fuses_layers", lambda dtype: False)  # slow to interpret, and tested apart
    monkeypatch.setattr(SelfChecks, "passes", lambda *_: False)
    monkeypatch.setitem(backends._BY_DEVICE_TYPE, DEVICE.type, lambda device: backend)
    for fast in (True, False):
        policy = disturb(make_policy(tiny_model, "dtype=bfloat16", f"fast={fast}", override, trains=trains))
        assert bool(policy.fusion) == fast and policy.model.dtype == torch.float32
        policy.score([Text(range(5, 12), range(1, 7))], 1.0).logprobs.sum().backward()
        gradients.append(torch.cat([weight.grad.flatten() for weight in policy.parameters.values()]))
    assert (gradients[0] - gradients[1]).norm() < 0.05 * gradients[1].norm()


@pytest.mark.parametrize(
    ("precision", "factor", "passes"), [("tf32", 1.0, True), ("tf32", 1.1, False), ("ieee", 1.0, False)]
)
def test_a_twin_that_multiplies_in_tf32_fails_no_right_kernel(precision, factor, passes):
    def in_tf32(*sides):
        return torch.mm(*((side.view(torch.int32) & -(2**13)).view(torch.float32) for side in sides))

    def trial(random):
        return Trial(lambda a, b: factor * a @ b, in_tf32, list(random(2, 32, 32, dtype=torch.float32)))

    matmul = torch.backends.cuda.matmul
    found, matmul.fp32_precision = matmul.fp32_precision, precision
    try:
        assert SelfChecks(torch.device("cpu")).passes("product", 1, trial) == passes
    finally:
        matmul.fp32_precision = found


def test_bfloat16_is_judged_by_the_chosen_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: [(7, 5), (8, 6)][device.index])
    chosen = [devices.choose_dtype("auto", torch.device("cuda", index)) for index in (0, 1)]
    assert chosen == [torch.float32, torch.bfloat16]


def test_tree_attention_stays_when_compiling_it_again_runs_out_of_memory(cuda_backend, monkeypatch):
    def fail(*_):
        raise TorchDynamoException("RuntimeError: Triton Error [CUDA]: out of memory")

    monkeypatch.setattr(cuda_backend.checks, "_try", lambda make_trial: None)
    monkeypatch.setattr(flex, "supports", lambda query, value: True)
    monkeypatch.setattr(flex, "tree_attention", fail)
    states, tree = torch.zeros(3, 1, 1, 2, 16, device=DEVICE), Tree([[0, 1]], cuda_backend)
    with pytest.raises(RuntimeError, match="out of memory"):
        cuda_backend.tree_attention(*states, tree.mask, AttentionOptions(1.0))
    assert not cuda_backend.checks.failures


@pytest.mark.parametrize(
    ("precision", "device", "stops"), [("tf32", "cuda", False), ("tf32", "cpu", True), ("ieee", "cuda", True)]
)
def test_the_rounding_of_tf32_does_not_stop_a_run(tiny_model, monkeypatch, precision, device, stops):
    policy, config = make_policy(tiny_model), load_recipe({"model": str(tiny_model), "data": "unused"})
    monkeypatch.setattr(policy, "device", torch.device(device))
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision=precision))
    with pytest.raises(RedinkError) if stops else nullcontext():
        check_gap(0.02, policy, config)
