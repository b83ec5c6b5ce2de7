"""One step of reinforcement learning: collect, score, advantages, loss, update.

`step` calls `_roll_out` and then `_update`, and each of those is followed by its own parts, in their order.
Every rank holds the step's whole batch, which is small, and passes its own share through the model.
The host only queues the passes. It waits for the device once an update, to decide whether to apply it.
"""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from redink.backends.transfer import to_device, to_host
from redink.config import uses_critic
from redink.core.records import Attempt, Task
from redink.core.seeds import keyed_generator, shuffled
from redink.learn.advantages import estimate_advantages
from redink.learn.collector import Collector
from redink.learn.context import RunContext
from redink.learn.metrics import Stopwatch, describe_groups
from redink.learn.micro_batches import make_batch
from redink.learn.optimizer import ParameterGroup
from redink.learn.parity import check_gap, logprob_gap
from redink.learn.scores import ScoreShaper, charge_unreadable_turns
from redink.learn.trainer import StepResult, Trainer, checked_loss
from redink.model.critic import Critic
from redink.model.policy import Policy
from redink.objectives import Batch, losses
from redink.objectives.kl import KLController, estimate_kl
from redink.rollout.episode import Episode
from redink.verifiers.faults import Control

_TERMS = ("loss/policy", "loss/kl", "loss/entropy", "loss/value")


@dataclass(kw_only=True)
class Rollout:
    """Sampled and scored answers, ready for their updates."""

    step: int  # which sampled them
    groups: list[list[Episode]]
    batch: Batch
    origins: list[tuple[int, int]]  # each sequence's group, and its place in that group
    advantages: Tensor | None  # the batch's, on the host
    trained: list[int]  # the sequences that carry a loss
    scored: list[int]  # the sequences that get old log-probs
    skipped: Tensor | None  # see `_score_skipped`
    metrics: dict[str, float]  # of how its groups were collected
    state_before: dict[str, Any]  # the collector's


class RLTrainer(Trainer):
    def __init__(self, context: RunContext, policy: Policy) -> None:
        config, self._policy = context.config, policy
        self._critic = Critic(policy, separate=config.critic.separate) if uses_critic(config) else None
        groups = [ParameterGroup(self._critic.head, config.critic.lr)] if self._critic else []
        if self._critic and self._critic.separate:
            groups.append(ParameterGroup(self._critic.trunk, config.optim.lr or 0.0))
        super().__init__(context, policy, groups)
        self._shaper = ScoreShaper(config.score, config.rollout.max_tokens)
        self._collector = Collector(context, policy, self._stream, self._shaper)
        self._kl = KLController(config.kl.coef, config.kl.target, config.kl.horizon)
        self._loss = context.hooks.loss.by_answer if context.hooks.loss else context.objective.loss
        self._has_one_update = config.update.epochs == config.update.minibatches == 1
        updates = (config.update.epochs or 1) * config.update.minibatches
        self._steps_per_rollout = updates if config.update.as_steps else 1
        self.rollout: Rollout | None = None  # the last step's
        self._has_updates_left = False

    def step(self, step: int) -> StepResult:
        timed, device, kl_coef = Stopwatch(), self._policy.device, self._kl.coef
        if self.rollout is None or not self._has_updates_left:
            self.rollout = None  # frees it first
            self.rollout = self._roll_out(step, timed)
        rollout = self.rollout
        with timed.on(device, "update"):
            batch, update = self._update(rollout, step)
        self._has_updates_left = step % self._steps_per_rollout > 0
        with timed.on(device, "reference"):
            if self._config.kl.measure and not batch.has("reference"):  # only the metric needs it
                reference = self._split(batch).reference_logprobs(self._collector.temperature)
                batch = batch.with_columns(reference=reference)
        rollout.batch = batch

        is_new = rollout.step == step
        unhelped = [group for group in rollout.groups if not group[0].prefix]  # the others have their own
        described = describe_groups(unhelped, self._shaper.lowest) | rollout.metrics
        measured = self._measure(batch.select(rollout.scored), observe=is_new)
        metrics = described | measured | {"kl_coef": kl_coef} | update
        if self._teacher and (distill := self._context.objective.distill):
            metrics = self._teacher.described(metrics, batch)
            if rollout.trained:  # only now are all the old log-probs known
                rollout.advantages = distill(batch, self._settings).cpu()
        return StepResult(metrics | timed.finish(), _records(rollout) if is_new else ())

    def _roll_out(self, step: int, timed: Stopwatch) -> Rollout:
        state, device = self._collector.state(), self._policy.device
        groups, chosen, metrics = self._collector.collect(step, timed)
        batch, origins, is_trainable = self._make_batch(groups, chosen)
        with timed.on(device, "reference"):
            batch = self._score(batch)
        with timed("credit"):
            batch, advantages, trained = self._with_advantages(batch) if is_trainable else (batch, None, [])
        with timed.on(device, "reference"):
            scored, skipped = self._score_skipped(batch, trained)
        return Rollout(
            step=step,
            groups=groups,
            batch=batch,
            origins=origins,
            advantages=advantages,
            trained=trained,
            scored=scored,
            skipped=skipped,
            metrics=metrics,
            state_before=state,
        )

    def _make_batch(
        self, groups: Sequence[Sequence[Episode]], chosen: Sequence[int]
    ) -> tuple[Batch, list[tuple[int, int]], bool]:
        """The batch, each sequence's group and place in that group, and whether to learn from it."""
        if (envs := self._context.envs) and not envs.rules.unreadable_reward:
            groups = charge_unreadable_turns(groups)
        takes_all = self._context.objective.prepare is not None
        origins = [
            (g, n)
            for g in chosen
            for n, episode in enumerate(groups[g])
            if not episode.is_left_out or (takes_all and episode.positions)
        ]
        is_trainable = bool(origins)
        if not is_trainable:  # the episodes are still scored, so that no step goes unchecked
            origins = [(g, n) for g, group in enumerate(groups) for n, e in enumerate(group) if e.positions]
        episodes, device = [groups[g][n] for g, n in origins], self._policy.device
        sampled = to_device([logprob for e in episodes for logprob in e.logprobs], device)
        batch = make_batch(episodes, [g for g, _ in origins], device)
        return batch.with_columns(sampler_logprobs=sampled), origins, is_trainable

    def _score(self, batch: Batch) -> Batch:
        """Add what the objective and the recipe need before the first update, and nothing more."""
        config, objective, temperature = self._config, self._context.objective, self._collector.temperature
        needs_reference = bool(self._kl.coef) or "reference" in objective.needs
        batch = self._with_frozen_logprobs(batch, temperature, reference=needs_reference)
        if self._critic:
            logprobs, values = self._split(batch).logprobs_and_values(temperature, self._critic)
            return batch.with_columns(old_logprobs=logprobs, old_values=values)
        # A step's only update computes the old log-probs itself, which saves a pass.
        has_kl_in_reward = config.kl.placement == "reward" and self._kl.coef
        prepares_from_them = objective.prepare and "old_logprobs" in objective.needs
        if not self._has_one_update or has_kl_in_reward or prepares_from_them or config.update.dropout:
            return batch.with_columns(old_logprobs=self._split(batch).logprobs(temperature))
        return batch

    def _with_advantages(self, batch: Batch) -> tuple[Batch, Tensor, list[int]]:
        """Also returns the advantages on the host, and the indices of the sequences that carry a loss."""
        context, device = self._context, self._policy.device
        with context.group.sharing_errors():
            if context.objective.prepare:
                columns = context.objective.prepare(batch, self._settings)
            else:
                scores = self._shaper.shape(batch.sequences)
                columns = estimate_advantages(
                    batch, scores, self._config, context.hooks, context.rubric.weights, self._kl.coef
                )
        columns = context.group.broadcast(columns)  # a user's hook may be random, and the ranks must agree
        # A masked answer has counted towards its group's baseline, and leaves both sides of the loss's mean.
        masks = self._config.loss.mask_truncated
        trained = [i for i, episode in enumerate(batch.sequences) if not (masks and episode.is_truncated)]
        advantages = columns["advantages"].cpu()
        batch = batch.with_columns(**{name: to_device(column, device) for name, column in columns.items()})
        moved = advantages.bool() | batch.taught.cpu() if context.objective.distill else advantages
        return replace(batch, is_idle=[not own.any() for own in batch.split(moved)]), advantages, trained

    def _with_gradient(self, batch: Batch) -> list[int]:
        """An answer with no advantage and no other loss adds nothing to the gradient, so it is not run."""
        config, context = self._config, self._context
        has_other_loss = self._kl.coef or config.loss.entropy or self._critic or context.hooks.loss
        if has_other_loss or not context.objective.skips_zero_advantage or batch.is_idle is None:
            return list(range(len(batch)))
        return [index for index, is_idle in enumerate(batch.is_idle) if not is_idle]

    def _score_skipped(self, batch: Batch, trained: Sequence[int]) -> tuple[list[int], Tensor | None]:
        """The sequences whose old log-probs the metrics need, and those that no other pass computes."""
        scored = list(range(len(batch)))
        if batch.has("old_logprobs"):
            return scored, None
        run = set(trained).intersection(self._with_gradient(batch)) if trained else set()
        if not (self._config.kl.measure or batch.has("reference") or self._teacher):
            # Only the sampler's check reads them. The update's answers serve it, or else one group's.
            scored = sorted(run) or list(trained or scored)[: self._config.rollout.group]
        skipped = batch.select([index for index in scored if index not in run])
        return scored, self._split(skipped).logprobs(self._collector.temperature)

    def _update(self, rollout: Rollout, step: int) -> tuple[Batch, dict[str, float]]:
        """Returns the batch with all its old log-probs, and the updates' mean metrics."""
        batch, trained, skipped = rollout.batch, rollout.trained, rollout.skipped
        if not trained:
            return batch.with_columns(old_logprobs=skipped), {"loss": 0.0}
        history: dict[str, list[float]] = defaultdict(list)
        config, policy, dropped = self._config, self._policy, 0
        place, as_steps = (step - 1) % self._steps_per_rollout, config.update.as_steps
        orders = self._minibatches(batch.select(trained), step - place)
        for order in orders[place : place + 1] if as_steps else orders:
            minibatch = batch.select([trained[index] for index in order])
            key = (config.seed, "dropout", step, len(history["loss"]), policy.group.rank)
            seed = keyed_generator(*key).getrandbits(53)
            for attempt in self._attempts():
                with attempt, policy.dropout(seed) if config.update.dropout else nullcontext():
                    sums, logprobs = self.accumulate_gradient(minibatch, step)
            for weight in policy.parameters.values() if as_steps else ():
                if weight.grad is None:  # every advantage was 0, but momentum and weight decay still act
                    weight.grad = torch.zeros_like(weight)
            if skipped is not None and logprobs is not None:
                batch = batch.with_columns(old_logprobs=skipped + logprobs)
            if not history["loss"]:
                checked = sorted(set(trained).intersection(rollout.scored))
                sums["logprob_gap"] = logprob_gap(batch.select(checked))["logprob_gap"]
            metrics = to_host(sums | {"grad_norm": self.optimizer.clip()})  # the one wait
            if "logprob_gap" in metrics:
                with self._context.group.sharing_errors():
                    check_gap(metrics.pop("logprob_gap"), policy, config)
            if not self.optimizer.step(metrics["grad_norm"]):
                dropped += 1
                del metrics["grad_norm"]
            for name, value in metrics.items():
                history[name].append(value)
        means = {name: statistics.fmean(values) for name, values in history.items()}
        return batch, {"loss": 0.0} | means | {"skipped_updates": dropped}

    def _minibatches(self, batch: Batch, step: int) -> list[list[int]]:
        """The sequences of each update."""
        config, orders = self._config, []
        count = min(config.update.minibatches, len(batch))
        for epoch in range(config.update.epochs or 1):
            # Whole groups are shuffled, because a group's answers share their prompt's computation.
            groups = shuffled(batch.by_group(), keyed_generator(config.seed, "minibatches", step, epoch))
            order = [index for group in groups for index in group]
            orders += [order[n * len(order) // count : (n + 1) * len(order) // count] for n in range(count)]
        return orders

    def accumulate_gradient(self, minibatch: Batch, step: int) -> tuple[dict[str, Tensor], Tensor | None]:
        """Returns the loss with its terms and, if the minibatch had none, the old log-probs."""
        config, critic, tokens = self._config, self._critic, sum(minibatch.lengths)
        if weigh := self._context.objective.weigh:
            minibatch = minibatch.with_columns(**weigh(minibatch, self._settings))
        else:
            weights = losses.token_weights(minibatch, config.loss.normalize, config.rollout.max_tokens)
            minibatch = minibatch.with_columns(weights=weights)
        is_warming_up = critic is not None and step <= config.critic.warmup

        passes = self._split(minibatch.select([] if is_warming_up else self._with_gradient(minibatch)))
        results, logprobs = [], []
        for micro, is_dummy in passes:
            micro = self._forward(micro)
            terms, means = self._loss_terms(micro)
            own = {"loss/entropy": micro.columns.get("entropy_weights", micro.weights)}
            sums = {name: (term * own.get(name, micro.weights)).sum() for name, term in terms.items()}
            self._backward(torch.stack(list(sums.values())).sum(), is_dummy)
            sums |= {name: values.sum() / tokens for name, values in means.items()}
            results.append({name: value.detach() for name, value in sums.items()})
            logprobs.append(micro.old_logprobs)
        metrics = passes.sum(results)
        if critic and (critic.separate or is_warming_up):
            metrics |= self._accumulate_critic_gradient(critic, minibatch)

        zero = minibatch.weights.new_zeros(())
        loss = sum((metrics[name] for name in _TERMS if name in metrics), zero)
        metrics = {"loss": loss, **metrics, "clip_fraction": metrics.get("clip_fraction", zero)}
        return metrics, None if minibatch.has("old_logprobs") else passes.all_reduce(logprobs)

    def _forward(self, micro: Batch) -> Batch:
        config, critic = self._config, self._critic
        scores = self._policy.score(
            micro.sequences, self._collector.temperature, entropy=config.loss.entropy > 0
        )
        # A step's only update is on-policy, whatever its dropout does.
        has_old = micro.has("old_logprobs") and not (self._has_one_update and config.update.dropout)
        return micro.with_columns(
            logprobs=scores.logprobs,
            entropy=scores.entropy,
            values=critic.values(scores.hidden) if critic and not critic.separate else None,
            old_logprobs=None if has_old else scores.logprobs.detach(),
        )

    def _loss_terms(self, micro: Batch) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Per token: the terms of the loss, and the objective's own metrics."""
        config = self._config
        if distill := self._context.objective.distill:
            micro = micro.with_columns(advantages=distill(micro, self._settings))
        metrics = checked_loss(self._loss(micro, self._settings), len(micro.logprobs))
        terms = {"loss/policy": metrics.pop("loss")}
        if config.kl.placement == "loss" and self._kl.coef:
            terms["loss/kl"] = self._kl.coef * losses.kl_loss(micro, config.kl.estimator)
        if config.vllm:
            correction = losses.sampler_correction(micro, config.vllm.max_ratio)
            terms = {name: correction * term for name, term in terms.items()}
        if micro.has("entropy"):
            terms["loss/entropy"] = -config.loss.entropy * micro.entropy
        if micro.has("values"):
            terms["loss/value"] = config.critic.coef * losses.value_loss(micro, config.critic.clip)
        return terms, metrics

    def _accumulate_critic_gradient(self, critic: Critic, minibatch: Batch) -> dict[str, Tensor]:
        """The value loss alone, which leaves the policy as it is."""
        settings, passes, results = self._config.critic, self._split(minibatch), []
        with critic.own_adapter() if critic.separate else nullcontext():
            for micro, is_dummy in passes:
                micro = micro.with_columns(values=critic.own_values(micro.sequences))
                loss = (settings.coef * losses.value_loss(micro, settings.clip) * micro.weights).sum()
                self._backward(loss, is_dummy)
                results.append({"loss/value": loss.detach()})
        return passes.sum(results)

    def _measure(self, batch: Batch, *, observe: bool) -> dict[str, float]:
        """The KL, which the coefficient's controller also observes, and the gap to the sampler."""
        scalars = logprob_gap(batch)
        if any(episode.prefix for episode in batch.sequences):  # part of an answer has only part of its KL
            batch = batch.select([i for i, episode in enumerate(batch.sequences) if not episode.prefix])
        if batch and batch.has("reference"):  # or no episode could be started, or it is not measured
            estimates = estimate_kl(self._config.kl.estimator, batch.old_logprobs, batch.reference)
            scalars = {"kl": estimates.mean(), "kl_sequence": estimates.sum() / len(batch)} | scalars
        metrics = to_host(scalars)
        if observe and "kl" in metrics:
            self._kl.observe(metrics["kl_sequence"], len(batch))
        return metrics

    @torch.no_grad()
    def measure(
        self, tasks: Sequence[Task], group: int, step: int
    ) -> tuple[list[list[Episode]], dict[str, float]]:
        """Groups for held-out tasks, with the loss and any KL that an update on them would have."""
        groups = self._collector.sample(tasks, group, step)
        batch, _, _ = self._make_batch(groups, range(len(groups)))
        batch = self._score(batch)
        batch, _, trained = self._with_advantages(batch)
        for attempt in self._attempts():
            with attempt:
                sums, _ = self.accumulate_gradient(batch.select(trained), step)
        if not batch.has("reference"):
            return groups, to_host(sums)
        if not batch.has("old_logprobs"):
            batch = batch.with_columns(old_logprobs=self._split(batch).logprobs(self._collector.temperature))
        return groups, to_host(sums) | self._measure(batch, observe=False)

    def state(self) -> dict[str, Any]:
        # A rollout is not saved, so a run that resumes between its updates samples its tasks again.
        again = self.rollout if self._has_updates_left else None
        return super().state() | {
            **(again.state_before if again else self._collector.state()),
            "kl_factor": self._kl.factor,
            "score_statistics": list(self._shaper.statistics),
            "lowest_score": self._shaper.lowest,
            "controls": {
                name: {"score": score, "attempt": _stored(attempt)}
                for name, (attempt, score) in self._context.rubric.controls.items()
            },
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        super().load_state(state)
        self._collector.load_state(state)
        self._kl.factor = state["kl_factor"]
        self._shaper.statistics = list(state["score_statistics"])
        self._shaper.lowest = state.get("lowest_score", 0.0)
        context = self._context
        if context.group.is_main:  # which alone finds the causes of faults
            tasks = {task.id: task for task in context.train_tasks}
            controls = {
                name: Control(Attempt(**stored["attempt"] | {"task": task}), stored["score"])
                for name, stored in state.get("controls", {}).items()
                if (task := tasks.get(stored["attempt"]["task"]))
            }
            context.rubric.restore(controls, context.envs.retry if context.envs else None)


def _stored(attempt: Attempt) -> dict[str, Any]:
    return vars(attempt) | {"task": attempt.task.id, "calls": list(map(vars, attempt.calls))}


def _records(rollout: Rollout) -> list[dict[str, Any]]:
    advantages = [] if rollout.advantages is None else rollout.batch.split(rollout.advantages)
    given = {rollout.origins[index]: advantages[index].tolist() for index in rollout.trained}
    return [
        episode.record(rollout.step, given.get((number, sample)))
        for number, group in enumerate(rollout.groups)
        for sample, episode in enumerate(group)
    ]
