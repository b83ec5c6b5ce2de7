"""AdamW with its schedule, clipping, and a guard against gradients that are not finite."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from redink.config import OptimConfig
from redink.errors import RedinkError

MAX_DROPPED = 10


@dataclass(frozen=True)
class ParameterGroup:
    """Clipped on its own, so that a critic's large gradient does not shrink the policy's."""

    parameters: Mapping[str, nn.Parameter]
    lr: float


def schedule_factor(config: OptimConfig, step: int, steps: int) -> float:
    """Steps count from 1. A decay would reach 0 on the step after the last."""
    if step <= config.warmup:
        return step / config.warmup
    progress = (step - 1 - config.warmup) / (steps - config.warmup)
    factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return factors[config.schedule]


class Optimizer:
    def __init__(self, groups: list[ParameterGroup], config: OptimConfig) -> None:
        """The first group is the policy's."""
        self._groups, self._config = groups, config
        self._parameters = {name: p for group in groups for name, p in group.parameters.items()}
        self._adam = torch.optim.AdamW(
            [{"params": list(group.parameters.values()), "lr": group.lr} for group in groups],
            betas=config.betas,
            eps=config.eps,
            weight_decay=config.weight_decay,
            fused=True,
        )
        self._dropped = 0  # updates in a row
        self.before_step: Callable[[], None] = lambda: None

    def set_step(self, step: int, steps: int) -> float:
        """Returns the policy's learning rate."""
        for group, settings in zip(self._groups, self._adam.param_groups, strict=True):
            settings["lr"] = group.lr * schedule_factor(self._config, step, steps)
        return self._adam.param_groups[0]["lr"]

    def step(self) -> float | None:
        """Returns the policy's gradient norm, or None, with nothing changed, if a gradient is not finite."""
        limit = self._config.max_grad_norm
        norms = []
        for group in self._groups:
            parameters = [p for p in group.parameters.values() if p.grad is not None]
            norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
            if limit is not None and norm > limit:
                nn.utils.clip_grads_with_norm_(parameters, limit, norm)
            norms.append(float(norm))
        finite = all(map(math.isfinite, norms))
        if finite:
            self.before_step()
            self._adam.step()
        self._adam.zero_grad()
        self._dropped = 0 if finite else self._dropped + 1
        if self._dropped == MAX_DROPPED:
            raise RedinkError(
                f"The last {MAX_DROPPED} gradients were not finite, so nothing is being learned. Check your "
                "own loss if there is one; otherwise lower optim.lr, or set dtype=float32."
            )
        return norms[0] if finite else None

    def weights(self) -> dict[str, Tensor]:
        return {f"weight/{name}": parameter.detach() for name, parameter in self._parameters.items()}

    def tensors(self) -> dict[str, Tensor]:
        """Everything that trains, and its moments."""
        return self.weights() | {
            f"{kind}/{name}": value
            for name, parameter in self._parameters.items()
            for kind, value in self._adam.state.get(parameter, {}).items()
        }

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        for name, weight in self.weights().items():
            weight.copy_(tensors[name])
        for key, value in tensors.items():
            kind, _, name = key.partition("/")
            if kind != "weight":
                parameter = self._parameters[name]
                self._adam.state[parameter][kind] = value.to(parameter.device, copy=True)
