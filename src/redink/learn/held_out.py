"""Results on held-out tasks: the validation curve, and the summary of before and after."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

from redink.algorithms import PAIRED
from redink.config import evaluation_tokens
from redink.evaluation.stats import paired_gain
from redink.learn.figures import Stopwatch, stop_if_mostly_faults
from redink.learn.job import Job
from redink.learn.preference import judge_pairs
from redink.learn.rollouts import roll_out
from redink.learn.supervised import demonstration_losses
from redink.model.learner import Learner
from redink.model.policy import Policy
from redink.records import Task
from redink.rollout.draws import Sampling
from redink.runs.files import write_lines
from redink.runs.folder import RunFolder, read_lines

Use = Literal["valid", "test"]
Record = Mapping[str, Any]

_FIELDS = {"pass@1": "passed", "reward": "score", "loss": "loss", "accuracy": "correct"}


class HeldOut:
    """Results are kept in the run folder, so a resumed run never computes one twice."""

    def __init__(self, job: Job, learner: Learner, run: RunFolder) -> None:
        self._job, self._learner, self._run = job, learner, run
        self._validated: dict[int, float] = {}
        self.metric: str | None = None

    def begin(self) -> None:
        """Judge the starting model, whose results also show which metric these tasks allow."""
        records = [*self._records("valid", 0), *self._records("test", 0)]
        self.metric = next((name for name in _FIELDS if _known(records, name)), None)

    def is_pending(self, step: int) -> bool:
        tasks = self._job.tasks
        return any(getattr(tasks, use) and not self._file(use, step).is_file() for use in get_args(Use))

    def validate(self, step: int) -> float:
        if step not in self._validated:
            results = _known(self._records("valid", step), self.metric)
            self._validated[step] = statistics.fmean(results.values() or [0.0])
        return self._validated[step]

    def best_step(self, steps: Sequence[int]) -> int:
        """The best of `steps` on validation, the later of equals; the last if none was validated."""
        sign = -1 if self.metric == "loss" else 1
        validated = [step for step in steps if self._file("valid", step).is_file()]
        return max(validated, key=lambda step: (sign * self.validate(step), step), default=steps[-1])

    def summarize(self, step: int) -> dict[str, Any]:
        """Compares the model as it is now, which is that of `step`, with the starting one."""
        before, after = (_known(self._records("test", at), self.metric) for at in (0, step))
        paired = [index for index in before if index in after]  # a grader's fault is no failure
        if not paired:
            return dict.fromkeys(("metric", "before", "after", "gain"))
        old, new = [before[index] for index in paired], [after[index] for index in paired]
        summary: dict[str, Any] = {
            "metric": self.metric,
            "before": {"value": statistics.fmean(old), "n": len(old)},
            "after": {"value": statistics.fmean(new), "n": len(new)},
            "gain": paired_gain(old, new)._asdict(),
        }
        if self.metric == "accuracy":
            longer = statistics.fmean(record["longer"] for record in self._records("test", step))
            summary["baseline"] = {"name": "longer answer wins", "value": longer, "n": len(new)}
        return summary

    def _file(self, use: Use, step: int) -> Path:
        return self._run.evaluations / f"{use}-{step:06d}.jsonl"

    def _records(self, use: Use, step: int) -> Sequence[Record]:
        tasks = getattr(self._job.tasks, use)
        if not tasks or self._file(use, step).is_file():
            return list(read_lines(self._file(use, step)))
        records = self._judge(tasks, step)
        write_lines(self._file(use, step), records)
        return records

    def _judge(self, tasks: Sequence[Task], step: int) -> Sequence[Record]:
        job, learner = self._job, self._learner
        if job.config.algorithm in PAIRED:
            return judge_pairs(job, learner, tasks, step)
        assert isinstance(learner, Policy)
        if not job.rubric.weights:
            losses = zip(tasks, demonstration_losses(job, learner, tasks), strict=True)
            return [{"task_id": task.id, "step": step, "loss": loss} for task, loss in losses]
        greedy = Sampling(max_tokens=evaluation_tokens(job.config), temperature=0)
        groups = roll_out(job, learner, [[(task, 0)] for task in tasks], greedy, (), Stopwatch())
        episodes = [episode for (episode,) in groups]
        stop_if_mostly_faults(episodes)
        return [episode.record(step) for episode in episodes]


def _known(records: Sequence[Record], metric: str | None) -> dict[int, float]:
    field = _FIELDS.get(metric or "", "")
    return {
        index: float(record[field])
        for index, record in enumerate(records)
        if record.get(field) is not None and record.get("status") != "fault"
    }
