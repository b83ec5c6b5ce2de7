"""What every model in training has: a device, the weights that train, and perhaps an adapter."""

import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from redink.config import Config, LoraConfig
from redink.errors import InputError, suggest
from redink.model.allocator import keep_freed_memory
from redink.model.source import ModelSource, choose_device, choose_dtype
from redink.parallel.team import Team


class Learner:
    model: Any
    parameters: dict[str, nn.Parameter]

    def __init__(self, source: ModelSource, config: Config) -> None:
        self.source, self.team = source, Team()
        self.device = choose_device(config.device)
        self.dtype = choose_dtype(config.dtype, self.device)
        self.token_budget = config.token_budget or (896 if self.device.type == "cpu" else 4096)
        if self.device.type == "cpu":
            keep_freed_memory()

    def fingerprint(self) -> str:
        """Tells one starting model from another, on any device and in either dtype."""
        heads = (
            p.detach().flatten()[:64].bfloat16().float().tolist()
            for name, p in self.model.named_parameters()
            if "lora_" not in name or (self.source.adapter and "lora_B" in name)
        )
        return hashlib.sha256(repr(sorted(heads)).encode()).hexdigest()

    def join(self, team: Team) -> None:
        self.team = team
        team.share(self)

    def save(self, folder: Path) -> None:
        raise NotImplementedError


def add_adapter(model: Any, lora: LoraConfig, seed: int, task_type: str | None = None) -> Any:
    """Put LoRA layers into `model`, freeze the rest of it, and return PEFT's wrapper around it."""
    settings = peft.LoraConfig(
        task_type=task_type,
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules="all-linear" if lora.target_modules in (None, ["all-linear"]) else lora.target_modules,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    names = {
        name.split(".")[-1]
        for name, m in model.named_modules()
        if isinstance(m, nn.Linear | Conv1D | nn.Embedding)
    }
    for target in lora.target_modules or ():
        if target != "all-linear" and target.split(".")[-1] not in names:
            raise InputError(
                f"lora.target_modules: this model has no layer '{target}'. {suggest(target, names)}"
            )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            return peft.get_peft_model(model, settings)
        except ValueError as error:
            raise InputError(
                f"LoRA cannot be put on these layers: {' '.join(str(error).split()):.200} Set "
                f"lora.target_modules to some of {', '.join(sorted(names))}, or set lora=null."
            ) from error


def checkpoint_layers(model: Any) -> None:
    """transformers' own switch works only in training mode, which would bring dropout back."""
    for layer in model.modules():
        if isinstance(layer, GradientCheckpointingLayer):
            layer.forward = partial(_recomputed, layer.forward)


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
