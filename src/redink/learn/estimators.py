"""From rewards to advantages."""

import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

STD_FLOOR = 1e-4


def tie(scores: Sequence[float]) -> bool:
    """Equal but for rounding, as weighted sums such as 0.1 + 0.2 and 0.3 are."""
    return max(scores) - min(scores) <= 1e-9 * max(1.0, *map(abs, scores))


def group_relative(scores: Sequence[float], *, scale: bool) -> list[float]:
    if tie(scores):
        return [0.0] * len(scores)
    mean = statistics.fmean(scores)
    spread = statistics.stdev(scores) + STD_FLOOR if scale else 1.0
    return [(score - mean) / spread for score in scores]


def leave_one_out(scores: Sequence[float], *, scale: bool) -> list[float]:
    """Each score less the mean of the others."""
    count = len(scores)
    return [advantage * count / max(count - 1, 1) for advantage in group_relative(scores, scale=scale)]


def gae(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> Tensor:
    """Generalised advantage estimation. Nothing follows the last token, even after a cut."""
    advantages = []
    advantage = following = 0.0
    for reward, value in zip(reversed(rewards.tolist()), reversed(values.tolist()), strict=True):
        advantage = reward + gamma * following - value + gamma * lam * advantage
        advantages.append(advantage)
        following = value
    return torch.tensor(advantages[::-1])


def whiten(advantages: Sequence[Tensor]) -> list[Tensor]:
    """To mean 0 and variance 1 over all the tokens of a step."""
    tokens = torch.cat(list(advantages)).double()
    mean, spread = tokens.mean(), (tokens.var(correction=0) + 1e-8).sqrt()
    return [((answer.double() - mean) / spread).float() for answer in advantages]
