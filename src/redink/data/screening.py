"""Letting a domain's checker look at tasks before any answer is written."""

from collections.abc import Mapping, Sequence

from redink import registry
from redink.config import RewardConfig, SandboxConfig
from redink.records import Task


def screen_tasks(
    tasks: Sequence[Task], rewards: Mapping[str, RewardConfig], sandbox: SandboxConfig
) -> tuple[list[Task], dict[str, str]]:
    """The tasks that can be checked here, with any fields that the checker adds; and why the rest cannot."""
    screened: list[Task | registry.Dropped] = list(tasks)
    for domain in registry.domains().values():
        check = rewards.get(domain.check, RewardConfig())
        own = [index for index, task in enumerate(tasks) if task.domain == domain.name]
        if own and domain.screen is not None and check.use is None:
            results = domain.screen([tasks[index] for index in own], check.model_extra or {}, sandbox)
            for index, result in zip(own, results, strict=True):
                screened[index] = result
    reasons = {
        t.id: s.reason for t, s in zip(tasks, screened, strict=True) if isinstance(s, registry.Dropped)
    }
    return [task for task in screened if isinstance(task, Task)], reasons


def describe_unavailable(reasons: Mapping[str, str]) -> str:
    task_id, reason = next(iter(reasons.items()))
    return f"{len(reasons):,} that the checker cannot load, such as {task_id:.80} ({reason:.200})"
