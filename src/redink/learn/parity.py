"""Checking that the sampler drew from the policy that the trainer scores."""

import torch
from torch import Tensor

from redink.backends.devices import rounds_coarsely
from redink.config import Config
from redink.core.errors import RedinkError
from redink.model.policy import Policy
from redink.model.scoring import Text
from redink.objectives import Batch
from redink.rollout.requests import Completion, Sampler, SamplingParams

# Rounding alone gives a mean gap near 1e-5 in float32 and 0.02 in bfloat16.
_FINE_LIMIT, _COARSE_LIMIT = 0.01, 0.2


def logprob_gap(batch: Batch) -> dict[str, Tensor]:
    if not batch:
        return {}
    gaps = (batch.old_logprobs - batch.sampler_logprobs).abs()
    return {"logprob_gap": gaps.mean(), "logprob_gap_max": gaps.max()}


@torch.no_grad()
def probe_sampler(sampler: Sampler, policy: Policy, config: Config) -> None:
    """For a server, before its first answers are stored: held-out ones are checked in no other way."""
    prompt = tuple(policy.source.tokenizer.encode("One, two,"))
    drawn = [Completion(context=prompt, key=("probe", number)) for number in range(4)]
    sampler.complete(drawn, SamplingParams(max_tokens=8))
    texts = [Text((*prompt, *c.tokens), range(len(prompt), len(prompt) + len(c.tokens))) for c in drawn]
    sampled = torch.tensor([c.logprobs for c in drawn]).flatten()
    check_gap(float((policy.score(texts, 1.0).logprobs.cpu() - sampled).abs().mean()), policy, config)


def check_gap(gap: float, policy: Policy, config: Config) -> None:
    is_coarse = config.vllm or rounds_coarsely(policy.dtype, policy.device)
    limit = config.max_logprob_gap or (_COARSE_LIMIT if is_coarse else _FINE_LIMIT)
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
        f"so the run stopped before learning from it. {cause}. To accept the gap, raise max_logprob_gap."
    )
