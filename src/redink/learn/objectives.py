"""The losses of one answer, token by token, and the weight that each token has in a minibatch."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from redink.config import LossConfig
from redink.learn.kl import estimate_kl


def clipped_surrogate(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, config: LossConfig
) -> tuple[Tensor, Tensor]:
    """The loss, and which tokens the clip has cut off from the gradient."""
    log_ratio = logprobs - old_logprobs
    if config.ratio == "sequence":
        # The answer's mean ratio with each token's own gradient (GSPO-token), so credit stays in place.
        log_ratio = log_ratio.mean().detach() + logprobs - logprobs.detach()
    ratio = log_ratio.clamp(max=20).exp()
    free = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    return torch.where(clipped > free, clipped, free), clipped > free


def kl_loss(estimator: str | None, logprobs: Tensor, old_logprobs: Tensor, reference: Tensor) -> Tensor:
    estimate = estimate_kl(estimator, logprobs, reference)
    if estimator == "k1":
        # The gradient of k1 itself has mean zero. That of the KL comes from which tokens get drawn.
        return estimate.detach() * (logprobs - old_logprobs).clamp(max=20).exp()
    return estimate


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None) -> Tensor:
    error = (values - returns) ** 2
    if clip is not None:
        clipped = (old_values + (values - old_values).clamp(-clip, clip) - returns) ** 2
        error = torch.where(clipped > error, clipped, error)
    return error / 2


def preference_loss(rewards: Tensor) -> Tensor:
    """Bradley and Terry's, for (pairs, 2) rewards with the chosen side first."""
    return -functional.logsigmoid(rewards[:, 0] - rewards[:, 1])


def token_weights(lengths: Sequence[int], normalize: str, max_tokens: int) -> list[float]:
    """Fixed for the whole minibatch before it is split into passes, so the split cannot change the loss."""
    if normalize == "sequence":
        return [1 / (len(lengths) * length) for length in lengths]
    total = sum(lengths) if normalize == "token" else len(lengths) * max_tokens
    return [1 / total] * len(lengths)
