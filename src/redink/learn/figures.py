"""The figures of a step: where its time went, and what its episodes were like."""

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from redink.errors import RedinkError
from redink.learn.estimators import tie
from redink.rollout.episode import Episode
from redink.verifiers.rubric import ENV


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.seconds[f"time/{phase}"] += time.perf_counter() - began


def describe_groups(groups: Sequence[Sequence[Episode]]) -> dict[str, float]:
    episodes = [episode for group in groups for episode in group]
    graded = [episode for episode in episodes if episode.score is not None]
    columns: dict[str, list[float]] = defaultdict(list)
    for episode in graded:
        assert episode.verdict is not None
        columns["reward"].append(episode.score or 0.0)
        if episode.verdict.passed is not None:
            columns["pass_rate"].append(episode.verdict.passed)
        for name, part in episode.parts.items():
            columns[f"reward/{name}"].append(part.score or 0.0)
    for episode in episodes:
        columns["length"].append(len(episode.positions))
        if episode.observations is not None:
            columns["turns"].append(len(episode.turns))
        columns["truncated"].append(episode.stop == "length")
        columns["entropy"] += [entropy for turn in episode.turns for entropy in turn.entropies]
    for group in groups:
        verdicts = [e.verdict for e in group if e.verdict and e.score is not None]
        if len(verdicts) > 1:
            tied = tie([verdict.score or 0.0 for verdict in verdicts])
            columns["no_signal"].append(tied)
            columns["stuck"].append(tied and not any(verdict.passed for verdict in verdicts))
    figures = {name: statistics.fmean(values) for name, values in columns.items()}
    figures["reward_std"] = statistics.pstdev(columns["reward"] or [0.0])
    figures |= {"answers": len(episodes), "faults": len(episodes) - len(graded)}
    return figures | {f"faults/{name}": count for name, count in _faults_by_reward(episodes).items()}


def _faults_by_reward(episodes: Sequence[Episode]) -> Counter[str]:
    return Counter(name for episode in episodes for name, part in episode.parts.items() if part.score is None)


def stop_if_mostly_faults(episodes: Sequence[Episode]) -> None:
    faults = [e.verdict for e in episodes if e.verdict and e.score is None]
    if 2 * len(faults) > len(episodes):
        names = ", ".join(f"'{name}'" for name, _ in _faults_by_reward(episodes).most_common())
        fix = "Fix the environment." if names == f"'{ENV}'" else f"Fix the reward {names}."
        raise RedinkError(
            f"{len(faults)} of {len(episodes)} answers could not be graded ({faults[0].message:.300}). "
            + (fix if names else "Add a reward that applies to these tasks.")
        )
