"""Scores -> token rewards -> advantages -> credit."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from redink.config import Config, uses_critic
from redink.learn import credit, estimators
from redink.learn.hooks import Hooks
from redink.learn.kl import estimate_kl
from redink.learn.sample import Sample, by_group, known


def assign_advantages(
    samples: Sequence[Sample],
    scores: Sequence[float],
    config: Config,
    hooks: Hooks,
    weights: Mapping[str, float],
    kl_coef: float,
) -> None:
    rewards = {s: _rewards(s, score, config, kl_coef) for s, score in zip(samples, scores, strict=True)}
    for group in by_group(samples):
        _estimate(group, [rewards[sample] for sample in group], config, hooks)
    # Whitening comes first, so that `credit.strength` is in units of the advantages that are used.
    if config.advantage.whiten:
        whitened = estimators.whiten([known(sample.advantages) for sample in samples])
        for sample, advantages in zip(samples, whitened, strict=True):
            sample.advantages = advantages
    if config.credit.rule == "dense":
        for group in by_group(samples):
            _give_credit(group, config, hooks, weights)


def _rewards(sample: Sample, score: float, config: Config, kl_coef: float) -> Tensor:
    rewards = credit.token_rewards(config.credit.rule, score, len(sample))
    if config.kl.placement == "reward" and kl_coef:
        rewards -= kl_coef * estimate_kl(config.kl.estimator, known(sample.logprobs), known(sample.reference))
    return rewards


def _estimate(group: Sequence[Sample], rewards: Sequence[Tensor], config: Config, hooks: Hooks) -> None:
    settings = config.advantage
    if uses_critic(config):
        for sample, own in zip(group, rewards, strict=True):
            sample.advantages = estimators.gae(own, known(sample.values), settings.gamma, settings.lam)
            sample.returns = sample.advantages + known(sample.values)
        return
    totals = [float(own.sum()) for own in rewards]
    if hooks.advantage:
        advantages = hooks.advantage(len(group), scores=totals).tolist()
    elif settings.estimator == "leave-one-out":
        advantages = estimators.leave_one_out(totals, scale=bool(settings.scale))
    else:
        advantages = estimators.group_relative(totals, scale=bool(settings.scale))
    for sample, advantage in zip(group, advantages, strict=True):
        sample.advantages = torch.full((len(sample),), advantage)


def _give_credit(group: Sequence[Sample], config: Config, hooks: Hooks, weights: Mapping[str, float]) -> None:
    answers = [([s.tokens[position] for position in s.positions], s.episode.score) for s in group]
    for sample, (tokens, score) in zip(group, answers, strict=True):
        advantages, marked = known(sample.advantages), credit.marked_tokens(sample.episode, weights)
        if hooks.credit is None:
            sample.advantages = credit.dense(advantages, marked, config.credit.strength)
        else:
            sample.advantages = hooks.credit(
                len(sample),
                advantages=advantages,
                marked=marked,
                strength=config.credit.strength,
                tokens=tokens,
                score=score,
                group=answers,
            )
