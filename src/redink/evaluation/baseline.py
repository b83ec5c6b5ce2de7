"""What a benchmark gives with no model: a few fixed answers, each tried on every task."""

from collections.abc import Sequence
from typing import Any

from redink.evaluation.progress import progress
from redink.evaluation.stats import mean_rate
from redink.records import Attempt, Task
from redink.verifiers.rubric import Rubric

_BATCH = 128  # tasks, enough for a checker to take those with the same libraries together


def baseline_score(answers: Sequence[str], tasks: Sequence[Task], rubric: Rubric) -> dict[str, Any]:
    """The share of tasks that any of the answers solves, and those tasks' ids with the first that does."""
    solved: dict[str, str] = {}
    judged = set()
    with progress("Baseline", len(tasks)) as advance:
        for start in range(0, len(tasks), _BATCH):
            batch = tasks[start : start + _BATCH]
            attempts = [
                Attempt(task=task, answer=text, is_program=True) for task in batch for text in answers
            ]
            for attempt, graded in zip(attempts, rubric.grade(attempts), strict=True):
                if graded.verdict.status != "fault":
                    judged.add(attempt.task.id)
                if graded.verdict.passed:
                    solved.setdefault(attempt.task.id, attempt.answer)
            advance(len(batch))
    if not judged:
        return {}
    value, low, high = mean_rate([float(task_id in solved) for task_id in sorted(judged)])
    return {"value": value, "low": low, "high": high, "n": len(judged), "solved": solved}
