"""Everything that a run needs and that can be checked before any weights load."""

import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from redink.config import Config, count_steps, evaluation_tokens, with_defaults
from redink.data.loading import counted
from redink.data.plan import DataPlan, load_plan
from redink.errors import InputError
from redink.learn.hooks import Hooks, load_hooks
from redink.model.source import ModelSource, choose_device, find_model
from redink.records import Task
from redink.rollout.text import Codec
from redink.runs.lifecycle import storable
from redink.runs.trackers import require_trackers
from redink.verifiers.rubric import Rubric


@dataclass(frozen=True, kw_only=True)
class Job:
    config: Config
    tasks: DataPlan
    source: ModelSource
    codec: Codec
    rubric: Rubric
    hooks: Hooks

    @property
    def train_tasks(self) -> list[Task]:
        return [task for _, tasks in self.tasks.train for task in tasks]

    @property
    def steps(self) -> int:
        return count_steps(self.config, sum(len(tasks) for _, tasks in self.tasks.train))

    def tasks_hash(self) -> str:
        """Changes if a place in the data would mean something else."""
        digest = hashlib.sha256()
        for tasks in (*(tasks for _, tasks in self.tasks.train), self.tasks.valid, self.tasks.test):
            digest.update(json.dumps([(task.id, task.prompt) for task in tasks], default=str).encode())
        return digest.hexdigest()

    def judging_hash(self) -> str:
        """Changes if held-out results could no longer be compared with earlier ones."""
        config = self.config
        rewards = storable({name: reward.model_dump() for name, reward in config.rewards.items()})
        for reward in rewards.values():  # files count by what is in them, wherever they lie
            file, _, function = str(reward["use"]).rpartition(":")
            reward["use"], reward["file"] = (_content(file), function), _content(str(reward.get("file")))
        limits = (evaluation_tokens(config), config.sandbox.timeout, config.sandbox.memory_mb)
        held_out = [task.data for task in (*self.tasks.valid, *self.tasks.test)]
        return hashlib.sha256(json.dumps([rewards, limits, held_out], default=str).encode()).hexdigest()


def _content(name: str) -> str:
    return Path(name).read_bytes().hex() if Path(name).is_file() else name


@contextmanager
def open_job(config: Config) -> Iterator[Job]:
    config = with_defaults(config)
    if config.algorithm != "sft" and not any(reward.weight for reward in config.rewards.values()):
        raise InputError(
            "The recipe has no reward. Add one, such as rewards.tests=1 or rewards.mine.use=FILE.py:FUNCTION."
        )
    require_trackers(config.trackers)
    choose_device(config.device)
    hooks = load_hooks(config)
    plan = load_plan(config)
    source = find_model(config.model, trust_remote_code=config.trust_remote_code)
    codec = Codec(source.tokenizer, config.prompt)
    codec.check_template([task for _, tasks in plan.train for task in tasks])
    plan = _drop_overlong(plan, config, source, codec)
    # Supervised training grades only what it evaluates on.
    trained = [] if config.algorithm == "sft" else [task for _, tasks in plan.train for task in tasks]
    graded = [*trained, *plan.valid, *plan.test]
    rewards = config.rewards if graded else {}
    with Rubric(rewards, config.sandbox, graded, timeout=config.reward_timeout) as rubric:
        yield Job(config=config, tasks=plan, source=source, codec=codec, rubric=rubric, hooks=hooks)


def _drop_overlong(plan: DataPlan, config: Config, source: ModelSource, codec: Codec) -> DataPlan:
    """A prompt is never cut: that would remove the very end that asks for an answer."""
    notes = list(plan.notes)
    context = source.context_length or math.inf

    def fitting(tasks: Sequence[Task], use: str, new_tokens: int) -> list[Task]:
        taught = config.algorithm == "sft" and use == "training"
        limit = min(config.prompt.max_tokens or math.inf, context if taught else context - new_tokens)

        def fits(task: Task) -> bool:
            return codec.prompt_fits(task, limit) and (
                not taught or len(codec.encode_demonstration(task, source.stop_ids)[0]) <= context
            )

        kept: list[Task] = []
        dropped: list[Task] = []
        for task in tasks:
            (kept if fits(task) else dropped).append(task)
        if dropped and not kept:
            raise InputError(
                f"Every {use} task is too long: a prompt may have {max(limit, 0)} tokens, in a context of "
                f"{context}. Raise prompt.max_tokens, lower rollout.max_tokens, or use another model."
            )
        if dropped:
            notes.append(
                f"Dropped {counted(len(dropped), f'{use} task')} for being over {limit} tokens, "
                f"such as {dropped[0].id:.80}."
            )
        return kept

    sampled, evaluated = config.rollout.max_tokens, evaluation_tokens(config)
    return replace(
        plan,
        train=[(weight, fitting(tasks, "training", sampled)) for weight, tasks in plan.train],
        valid=fitting(plan.valid, "validation", evaluated),
        test=fitting(plan.test, "test", evaluated),
        notes=notes,
    )
