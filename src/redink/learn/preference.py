"""Learning from preference pairs, as a step of the same loop.

A reward model and DPO have one loss. They differ in what an answer's reward is: the classifier's output, or
beta times the log of how much likelier the policy has made the answer (Rafailov et al. 2023).
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from redink.learn.figures import Stopwatch
from redink.learn.job import Job
from redink.learn.method import StepResult
from redink.learn.objectives import preference_loss
from redink.learn.optimizer import Optimizer, ParameterGroup
from redink.learn.pairs import Pairs, sides
from redink.learn.stream import TaskStream
from redink.model.learner import Learner
from redink.model.policy import Policy
from redink.model.reward_model import RewardModel
from redink.model.scoring import Text, padded_passes
from redink.records import Task

Pass = tuple[list[int], Tensor]  # the indices of some pairs, and their (pairs, 2) rewards


class Preference:
    def __init__(self, job: Job, learner: Learner) -> None:
        self._job, self._learner, config = job, learner, job.config
        self._stream = TaskStream(job.tasks.train, config.seed)
        self.optimizer = Optimizer([ParameterGroup(learner.parameters, config.optim.lr or 0.0)], config.optim)

    def step(self, step: int) -> StepResult:
        timed, tasks = Stopwatch(), self._stream.take(self._job.config.rollout.prompts)
        with timed("update"):
            rewards = self.backward(tasks)
            norm = self.optimizer.step()
        chosen, rejected = rewards.mean(0).tolist()
        metrics = {
            **dict.fromkeys(("reward", "kl", "length")),
            "loss": float(preference_loss(rewards).mean()),
            "accuracy": sum(_credit(*pair) for pair in rewards.tolist()) / len(tasks),
            "chosen": chosen,
            "rejected": rejected,
            "grad_norm": norm,
            "skipped_updates": int(norm is None),
        }
        return StepResult(metrics | timed.seconds)

    def backward(self, tasks: Sequence[Task]) -> Tensor:
        """Accumulate the gradient of the mean loss, and return each pair's rewards."""
        rewards = torch.empty(len(tasks), 2)
        for indices, own in _passes(self._job, self._learner, tasks):
            (preference_loss(own).sum() / len(tasks)).backward()
            rewards[indices] = own.detach()
        return rewards

    def state(self) -> dict[str, Any]:
        return {"taken": list(self._stream.taken)}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._stream.taken = list(state["taken"])


@torch.no_grad()
def judge_pairs(job: Job, learner: Learner, tasks: Sequence[Task], step: int) -> list[dict[str, Any]]:
    """A record of each pair, as the run folder stores it (docs/rlhf.md)."""
    rewards = torch.empty(len(tasks), 2)
    for indices, own in _passes(job, learner, tasks):
        rewards[indices] = own
    return [
        {
            "task_id": task.id,
            "step": step,
            "chosen": chosen,
            "rejected": rejected,
            "correct": _credit(chosen, rejected),
            "longer": _credit(*(len(side.strip()) for side in sides(task))),
        }
        for task, (chosen, rejected) in zip(tasks, rewards.tolist(), strict=True)
    ]


def _credit(chosen: float, rejected: float) -> float:
    """A tie counts half, as a coin would."""
    return 0.5 if chosen == rejected else float(chosen > rejected)


def _passes(job: Job, learner: Learner, tasks: Sequence[Task]) -> Iterator[Pass]:
    """A pair's sides always share a pass, since its loss needs both."""
    pairs = Pairs(job.config, job.source, job.codec)
    if isinstance(learner, RewardModel):
        rows = [pairs.as_read(task) for task in tasks]
        lengths = [2 * max(len(row["input_ids"]) for row in pair) for pair in rows]
        for indices in padded_passes(lengths, learner.token_budget):
            yield indices, learner.score([row for index in indices for row in rows[index]]).view(-1, 2).cpu()
    else:
        assert isinstance(learner, Policy)
        texts = [pairs.as_written(task) for task in tasks]
        lengths = [2 * max(len(text.tokens) for text in pair) for pair in texts]
        for indices in padded_passes(lengths, learner.token_budget):
            batch = [text for index in indices for text in texts[index]]
            yield indices, job.config.dpo.beta * _log_ratios(learner, batch).view(-1, 2)


def _log_ratios(policy: Policy, texts: Sequence[Text]) -> Tensor:
    with policy.reference() as score:
        reference = score(texts, 1.0)
    # Token by token first: two long sums would lose the digits in which they differ.
    ratios = (policy.score(texts, 1.0).logprobs - reference).cpu()
    return torch.stack([own.sum() for own in ratios.split([len(text.positions) for text in texts])])
