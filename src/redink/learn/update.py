"""The updates of one step. Nothing here knows which algorithm it serves."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from redink.config import Config
from redink.learn import objectives
from redink.learn.hooks import Hook
from redink.learn.optimizer import Optimizer
from redink.learn.parity import check_parity
from redink.learn.sample import Sample, by_group, known
from redink.model.critic import Critic
from redink.model.policy import Policy
from redink.model.scoring import by_sequence
from redink.seeds import keyed_generator

Terms = dict[str, Tensor]  # each a value a token


class Updater:
    def __init__(
        self, policy: Policy, critic: Critic | None, optimizer: Optimizer, config: Config, loss: Hook | None
    ) -> None:
        self._policy, self._critic, self._optimizer = policy, critic, optimizer
        self._config, self._loss = config, loss

    def run(self, samples: Sequence[Sample], step: int, kl_coef: float) -> dict[str, float]:
        figures: dict[str, list[float]] = defaultdict(list)
        skipped = 0
        for minibatch in self._minibatches(samples, step):
            own = self.backward(minibatch, step, kl_coef)
            if not figures:
                check_parity(samples, self._policy, self._config)
            if (norm := self._optimizer.step()) is None:
                skipped += 1
            else:
                own["grad_norm"] = norm
            for name, value in own.items():
                figures[name].append(value)
        means = {name: statistics.fmean(values) for name, values in figures.items()}
        return means | {"skipped_updates": skipped}

    def _minibatches(self, samples: Sequence[Sample], step: int) -> Iterator[list[Sample]]:
        count = min(self._config.update.minibatches, len(samples))
        for epoch in range(self._config.update.epochs or 1):
            random = keyed_generator(self._config.seed, "minibatches", step, epoch)
            # Whole groups are shuffled, because a group's answers share their prompt's computation.
            order = [s for group in sorted(by_group(samples), key=lambda _: random.random()) for s in group]
            for index in range(count):
                yield order[index * len(order) // count : (index + 1) * len(order) // count]

    def backward(self, minibatch: Sequence[Sample], step: int, kl_coef: float) -> dict[str, float]:
        """Accumulate the gradient of the minibatch's loss, and return the loss and its parts."""
        config, critic = self._config, self._critic
        lengths = [len(sample) for sample in minibatch]
        shares = objectives.token_weights(lengths, config.loss.normalize, config.rollout.max_tokens)
        tally = _Tally(dict(zip(minibatch, shares, strict=True)))
        if critic is None or step > config.critic.warmup:
            self._policy_passes(minibatch, tally, kl_coef if config.kl.placement == "loss" else 0.0)
        if critic and critic.separate:
            with critic.own_adapter():
                self._critic_passes(minibatch, tally, critic)
        elif critic and step <= config.critic.warmup:
            self._critic_passes(minibatch, tally, critic)
        return tally.figures()

    def _policy_passes(self, minibatch: Sequence[Sample], tally: "_Tally", kl_coef: float) -> None:
        """With the value loss of a critic that shares the policy's trunk."""
        config, critic = self._config, self._critic
        for batch in self._policy.passes([sample for sample in minibatch if self._is_needed(sample)]):
            scores = self._policy.score(batch, config.rollout.temperature, entropy=config.loss.entropy > 0)
            terms = {
                sample: self._policy_terms(sample, logprobs, kl_coef)
                for sample, logprobs in by_sequence(batch, scores.logprobs).items()
            }
            if scores.entropy is not None:
                for sample, entropy in by_sequence(batch, scores.entropy).items():
                    terms[sample]["loss/entropy"] = -config.loss.entropy * entropy
            if critic and not critic.separate:
                for sample, values in by_sequence(batch, critic.values(scores.hidden)).items():
                    terms[sample] |= self._value_terms(sample, values)
            tally.add(terms).backward()

    def _critic_passes(self, minibatch: Sequence[Sample], tally: "_Tally", critic: Critic) -> None:
        """The value loss alone, which leaves the policy as it is."""
        for batch in self._policy.passes(minibatch):
            values = by_sequence(batch, critic.own_values(batch))
            tally.add({sample: self._value_terms(sample, own) for sample, own in values.items()}).backward()

    def _is_needed(self, sample: Sample) -> bool:
        """An answer with no advantage and no other loss adds nothing to the gradient, so it is not run."""
        has_other_loss = (
            sample.reference is not None or self._config.loss.entropy or self._critic or self._loss
        )
        return bool(has_other_loss or known(sample.advantages).any())

    def _policy_terms(self, sample: Sample, logprobs: Tensor, kl_coef: float) -> Terms:
        if sample.logprobs is None:  # the step's only update, so these are also the old log-probs
            sample.logprobs = logprobs.detach()
        old, advantages = sample.logprobs, known(sample.advantages)
        if self._loss is None:
            loss, clipped = objectives.clipped_surrogate(logprobs, old, advantages, self._config.loss)
            terms = {"loss/policy": loss, "clipped": clipped}
        else:
            arguments = {"logprobs": logprobs, "old_logprobs": old, "advantages": advantages}
            terms = {"loss/policy": self._loss(len(sample), **arguments)}
        if kl_coef:
            reference = known(sample.reference)
            terms["loss/kl"] = kl_coef * objectives.kl_loss(
                self._config.kl.estimator, logprobs, old, reference
            )
        return terms

    def _value_terms(self, sample: Sample, values: Tensor) -> Terms:
        settings = self._config.critic
        old, returns = known(sample.values), known(sample.returns)
        return {"loss/value": settings.coef * objectives.value_loss(values, old, returns, settings.clip)}


class _Tally:
    """Weighs each answer's terms into the loss, and remembers the parts."""

    def __init__(self, weights: Mapping[Sample, float]) -> None:
        self._weights = weights
        self._sums: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, terms: Mapping[Sample, Terms]) -> Tensor:
        losses = []
        for sample, own in terms.items():
            for name, values in own.items():
                if name != "clipped":
                    losses.append(values.sum() * self._weights[sample])
                self._sums[name].append(values.sum() if name == "clipped" else losses[-1].detach())
        return torch.stack(losses).sum()

    def figures(self) -> dict[str, float]:
        parts = {name: float(torch.stack(values).sum()) for name, values in self._sums.items()}
        clip_fraction = parts.pop("clipped", 0.0) / sum(map(len, self._weights))
        return {"loss": sum(parts.values(), 0.0), **parts, "clip_fraction": clip_fraction}
