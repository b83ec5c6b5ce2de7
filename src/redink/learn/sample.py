"""An episode on its way through a step."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from redink.rollout.episode import Episode


@dataclass(eq=False)
class Sample:
    """Each tensor has an entry a sampled token, and lies on the CPU."""

    episode: Episode
    group: int
    logprobs: Tensor | None = None  # the trainer's own, before the step's first update
    reference: Tensor | None = None
    values: Tensor | None = None
    returns: Tensor | None = None
    advantages: Tensor | None = None
    weight: float = 0.0  # of each of its tokens, in the present minibatch's loss

    @property
    def tokens(self) -> Sequence[int]:
        return self.episode.tokens

    @property
    def positions(self) -> Sequence[int]:
        return self.episode.positions

    def __len__(self) -> int:
        return len(self.positions)

    def sampler_logprobs(self) -> Tensor:
        return torch.tensor(self.episode.logprobs)


def by_group(samples: Sequence[Sample]) -> list[list[Sample]]:
    groups: dict[int, list[Sample]] = {}
    for sample in samples:
        groups.setdefault(sample.group, []).append(sample)
    return list(groups.values())


def known(tensor: Tensor | None) -> Tensor:
    """A field that an earlier phase of the step has filled in."""
    assert tensor is not None
    return tensor
