"""Checking that the sampler drew from the policy that the trainer scores."""

from collections.abc import Sequence

import torch

from redink.config import Config
from redink.errors import RedinkError
from redink.learn.sample import Sample
from redink.model.policy import Policy

# Rounding alone gives a mean gap near 1e-5 in float32 and 0.02 in bfloat16.
_LIMITS = {torch.float32: 0.01, torch.bfloat16: 0.2}


def logprob_gap(samples: Sequence[Sample]) -> dict[str, float]:
    gaps = [(s.logprobs - s.sampler_logprobs()).abs() for s in samples if s.logprobs is not None]
    if not gaps:
        return {}
    return {"logprob_gap": float(torch.cat(gaps).mean()), "logprob_gap_max": float(torch.cat(gaps).max())}


def check_parity(samples: Sequence[Sample], policy: Policy, config: Config) -> None:
    gap = logprob_gap(samples).get("logprob_gap", 0.0)
    limit = config.max_logprob_gap or _LIMITS[torch.bfloat16 if config.vllm else policy.dtype]
    if gap <= limit:
        return
    if config.vllm:
        cause = (
            "Check that the server has this model, unquantised, and that no other run is sending it weights"
        )
    elif policy.dtype != torch.float32:
        cause = "bfloat16 may be too coarse for this model: set dtype=float32"
    elif policy.fusion is not None:
        cause = (
            "Either the sampler has stale weights, or the fast path does not fit this model: set fast=false"
        )
    else:
        cause = (
            "Either the sampler has stale weights, or this model's output depends on its cache or its batch"
        )
    raise RedinkError(
        f"The sampler's and the trainer's log-probs differ by {gap:.3g} a token, and the limit is {limit:g}, "
        f"so this step's update was not made. {cause}. To accept the gap, raise max_logprob_gap."
    )
