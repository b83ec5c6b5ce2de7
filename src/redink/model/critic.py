"""The value of each state: a head on the policy's trunk, or on an adapter of its own."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional

from redink.model.policy import Policy
from redink.model.scoring import Scorable

_ADAPTER = "critic"


class Critic:
    def __init__(self, policy: Policy, *, separate: bool) -> None:
        self._policy, self.separate = policy, separate
        width = policy.model.get_output_embeddings().weight.shape[1]
        # From zero, so that the first advantages are plain returns and no seed is involved.
        self._weight = nn.Parameter(torch.zeros(width, device=policy.device))
        self._bias = nn.Parameter(torch.zeros((), device=policy.device))
        self.head = {"critic.weight": self._weight, "critic.bias": self._bias}
        self.trunk = policy.copy_adapter(_ADAPTER) if separate else {}

    def values(self, hidden: Tensor) -> Tensor:
        # At unit length, one learning rate suits every model, whatever the scale of its states.
        return functional.normalize(hidden.float(), dim=-1) @ self._weight + self._bias

    @contextmanager
    def own_adapter(self) -> Iterator[None]:
        """Both the forward and the backward pass of a separate critic belong inside."""
        with self._policy.adapter(_ADAPTER):
            yield

    def own_values(self, sequences: Sequence[Scorable]) -> Tensor:
        """From a pass of their own. The gradient stops at the head of a shared trunk."""
        with torch.set_grad_enabled(self.separate and torch.is_grad_enabled()):
            hidden = self._policy.score(sequences, 1.0).hidden
        return self.values(hidden)
