"""From verdicts to pass@k, and from two sets of them to a paired gain."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from redink.evaluation.stats import mean_rate, paired_gain, pass_at_k
from redink.records import Task, Verdict
from redink.registry import Benchmark

Rates = dict[str, dict[str, float]]  # metric -> task id -> rate

_USUAL_KS = (1, 10, 100)


def default_ks(samples: int) -> list[int]:
    return sorted({samples, *(k for k in _USUAL_KS if k <= samples)})


def subsets_passed(benchmark: Benchmark, task: Task, verdict: Verdict) -> dict[str, bool]:
    """Whether the answer passed each of the benchmark's weaker checks."""
    return {
        name: bool(verdict.passed) or tuple(verdict.tests[: size(task)]) == ("passed",) * size(task)
        for name, size in benchmark.subsets.items()
    }


def outcomes(benchmark: Benchmark, verdicts: Iterable[Verdict]) -> dict[str, int]:
    judged = [verdict for verdict in verdicts if verdict.status != "fault"]
    return {name: sum(map(fits, judged)) for name, fits in benchmark.outcomes.items()}


def task_rates(benchmark: Benchmark, graded: Iterable[tuple[Task, Verdict]], ks: Sequence[int]) -> Rates:
    """A fault is neither a pass nor a failure. A task that faults leave short of k samples is left out."""
    outcomes: dict[str, dict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))
    for task, verdict in graded:
        if verdict.status != "fault":
            outcomes[""][task.id].append(bool(verdict.passed))
            for name, passed in subsets_passed(benchmark, task, verdict).items():
                outcomes[f"{name}/"][task.id].append(passed)
    rates = {
        f"{prefix}pass@{k}": {
            task_id: pass_at_k(len(passes), sum(passes), k)
            for task_id, passes in by_task.items()
            if len(passes) >= k
        }
        for prefix, by_task in outcomes.items()
        for k in ks
    }
    return {metric: by_task for metric, by_task in rates.items() if by_task}


def scores(rates: Rates) -> dict[str, dict[str, Any]]:
    summary = {}
    for metric, by_task in rates.items():
        value, low, high = mean_rate(list(by_task.values()))
        summary[metric] = {"value": value, "low": low, "high": high, "n": len(by_task)}
    return summary


def gains(before: Rates, after: Rates) -> dict[str, dict[str, Any]]:
    """For each metric, `after` less `before` over the tasks that both answered."""
    return {
        metric: _gain(before[metric], by_task)
        for metric, by_task in after.items()
        if by_task.keys() & before.get(metric, {}).keys()
    }


def _gain(before: Mapping[str, float], after: Mapping[str, float]) -> dict[str, Any]:
    pairs = [(before[task_id], rate) for task_id, rate in after.items() if task_id in before]
    interval = paired_gain([old for old, _ in pairs], [new for _, new in pairs])
    better, worse = sum(new > old for old, new in pairs), sum(new < old for old, new in pairs)
    return interval._asdict() | {"n": len(pairs), "better": better, "worse": worse}
