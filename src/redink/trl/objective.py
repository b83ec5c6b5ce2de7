"""GRPO as TRL computes it: its advantages, its weight for each token, and its kinds of loss."""

import math
import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

from redink.objectives import Batch, LossSettings, Objective, losses
from redink.objectives.advantages import STD_FLOOR, group_relative, rank_last
from redink.objectives.kl import estimate_kl

Scores = list[float | None]  # None for an answer that no reward has scored


def prepare(batch: Batch, settings: LossSettings) -> dict[str, Tensor]:
    """An answer with no score has no advantage and no part in any baseline, but it stays in the loss."""
    options, episodes, groups = settings.options, batch.sequences, batch.by_group()
    by_generation = _by_generation(batch, settings)
    scores: Scores = [episode.score for episode in episodes]
    is_normalized_first = options["multi_objective_aggregation"] == "normalize_then_sum"
    if is_normalized_first:
        scores = [None if score is None else 0.0 for score in scores]
        for name, weight in options["reward_weights"].items():
            own = [e.parts[name].score if name in e.parts and e.score is not None else None for e in episodes]
            terms = zip(scores, _compared(own, groups, scale=True), strict=True)
            scores = [None if score is None else score + weight * term for score, term in terms]
    scores = _with_broken_last(scores, batch)
    if is_normalized_first:
        advantages = _compared(scores, by_generation, scale=True)
    else:
        advantages = _compared(scores, groups, scale=options["scale_rewards"] == "group")
        for indices in by_generation if options["scale_rewards"] == "batch" else ():
            known = [score for index in indices if (score := scores[index]) is not None]
            deviation = statistics.stdev(known) if len(known) > 1 else 0.0
            for index in indices:
                advantages[index] /= deviation + STD_FLOOR

    kept = torch.tensor(_kept(batch, settings))
    tokens, mean_tokens = kept * torch.tensor(batch.lengths), torch.zeros(len(batch))
    for indices in by_generation:
        mean_tokens[indices] = tokens[indices].sum().clamp(min=1) / len(indices)
    columns = {"advantages": torch.tensor(advantages) * kept, "kept": kept, "mean_tokens": mean_tokens}
    return {name: column.repeat_interleave(torch.tensor(batch.lengths)) for name, column in columns.items()}


def _kept(batch: Batch, settings: LossSettings) -> list[float]:
    masks = settings.options["mask_truncated_completions"]
    return [float(not (masks and episode.stop == "length")) for episode in batch.sequences]


def _by_generation(batch: Batch, settings: LossSettings) -> list[list[int]]:
    """The sequences of each of TRL's generation batches. An update may take in several."""
    found: dict[int, list[int]] = {}
    for index, group in enumerate(batch.groups):
        found.setdefault(group // settings.options["generation_prompts"], []).append(index)
    return list(found.values())


def _compared(scores: Scores, groups: Sequence[Sequence[int]], *, scale: bool) -> list[float]:
    advantages = [0.0] * len(scores)
    for group in groups:
        if known := {index: score for index in group if (score := scores[index]) is not None}:
            for index, value in zip(known, group_relative(list(known.values()), scale=scale), strict=True):
                advantages[index] = value
    return advantages


def _with_broken_last(scores: Scores, batch: Batch) -> Scores:
    """For an answer on which a reward raised, where TRL would have ended the run."""
    broken = {index: 0.0 for index, e in enumerate(batch.sequences) if e.broke_checker and e.parts}
    rewards = [torch.tensor([score or 0.0], dtype=torch.float64) for score in scores]
    ranked = rank_last(rewards, batch.by_group(), broken)
    return [float(ranked[index]) if index in broken else score for index, score in enumerate(scores)]


def weigh(batch: Batch, settings: LossSettings) -> dict[str, Tensor]:
    """A masked answer has no weight, and still counts among the answers that a mean is taken over."""
    options, kept = settings.options, batch.columns["kept"]
    kind, size = options["loss_type"], options["micro_batch"]
    tokens = [own * length for own, length in zip(_kept(batch, settings), batch.lengths, strict=True)]
    # TRL sorts an update's answers by length, and then cuts them into micro-batches.
    orders = [sorted(own, key=tokens.__getitem__) for own in _by_generation(batch, settings)]
    micro_batches = [order[start : start + size] for order in orders for start in range(0, len(order), size)]
    together = {index: sum(tokens[i] for i in indices) for indices in micro_batches for index in indices}
    counts = batch.on_device([tokens, [together[index] for index in range(len(batch))]], kept)
    length, micro_tokens = counts.clamp(min=1)[:, batch.sequence]
    by_micro_batch = kept / micro_tokens / len(micro_batches)
    if kind == "bnpo":
        return {"weights": by_micro_batch}
    divisors = {"grpo": length, "sapo": length, "dr_grpo": options["max_completion_length"], "luspo": 1}
    divisor = divisors.get(kind, batch.columns["mean_tokens"])
    return {"weights": kept / (divisor * len(batch)), "entropy_weights": by_micro_batch}


def loss(batch: Batch, settings: LossSettings) -> dict[str, Tensor]:
    options, advantages = settings.options, batch.advantages
    log_ratio, ratio = batch.logprobs.detach() - batch.old_logprobs, losses.importance_ratio(batch, settings)

    def by_sign(name: str, is_positive: Tensor) -> Tensor:
        return torch.where(is_positive, options[f"{name}_pos"], options[f"{name}_neg"])

    if options["loss_type"] == "cispo":
        result = losses.capped_surrogate(batch, settings)
    elif options["loss_type"] == "sapo":
        temperature = by_sign("sapo_temperature", advantages > 0)
        result = {"loss": -advantages * 4 / temperature * (temperature * (ratio - 1)).sigmoid()}
    elif options["loss_type"] == "vespo":
        power = by_sign("vespo_k", advantages >= 0)
        decay = by_sign("vespo_lambda", advantages >= 0).clamp(min=1e-4)
        whole = batch.sum_by_sequence(log_ratio.clamp(-20, 20)).clamp(math.log(1e-8), 20)[batch.sequence]
        result = {"loss": -advantages * (power * whole - decay * whole.expm1()).exp() * batch.logprobs}
    else:
        result = losses.clipped_surrogate(batch, settings)
        is_clipped = result["clip_fraction"]
        result |= {"clip_low": is_clipped & (advantages < 0), "clip_high": is_clipped & (advantages > 0)}
        if (delta := options["delta"]) is not None:
            bounded = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)
            result["loss"] = torch.maximum(-advantages * ratio.clamp(max=delta), -advantages * bounded)

    if (threshold := options["off_policy_mask_threshold"]) is not None:
        drift = -batch.mean_by_sequence(log_ratio)[batch.sequence]
        result["loss"] = result["loss"] * ((advantages >= 0) | (drift <= threshold))
    if beta := options["uncorrected_beta"]:  # k3's own gradient, in place of the KL's that the step adds
        k3 = estimate_kl("k3", batch.logprobs, batch.reference)
        result["loss"] = result["loss"] + beta * (k3 - losses.kl_loss(batch, "k3"))
    return result


# The options that are GRPOConfig's arguments as they stand.
ARGUMENTS = (
    "delta",
    "loss_type",
    "mask_truncated_completions",
    "max_completion_length",
    "multi_objective_aggregation",
    "off_policy_mask_threshold",
    "scale_rewards",
    *(
        f"{name}_{sign}"
        for name in ("sapo_temperature", "vespo_k", "vespo_lambda")
        for sign in ("pos", "neg")
    ),
)
GRPO = Objective(
    loss=loss,
    prepare=prepare,
    weigh=weigh,
    options=dict.fromkeys(
        (*ARGUMENTS, "cap", "generation_prompts", "micro_batch", "reward_weights", "uncorrected_beta")
    ),
    skips_zero_advantage=True,
)
