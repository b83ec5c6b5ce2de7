"""Sampling and grading whole groups, each in one of the run's processes."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from redink.learn.figures import Stopwatch
from redink.learn.job import Job
from redink.model.policy import Policy
from redink.parallel.team import deal
from redink.rollout.draws import Sampling
from redink.rollout.driver import Draws, Driver, Key
from redink.rollout.episode import Episode, graded


class _Share(NamedTuple):
    episodes: list[Episode]
    seconds: dict[str, float]
    logged: dict[str, list[float]]  # by the rewards


def roll_out(
    job: Job, policy: Policy, groups: Sequence[Draws], sampling: Sampling, key: Key, timed: Stopwatch
) -> list[list[Episode]]:
    team, progress = job.team, job.rubric.progress
    # Of a group's tokens only the prompt's are known yet, at about four characters each.
    costs = [len(str(group[0][0].prompt)) / 4 + len(group) * sampling.max_tokens for group in groups]
    hands = deal(costs, team.size)
    work = partial(_roll_out, job, policy, sampling, key, (progress.step, progress.steps))
    shares = team.each([partial(work, [draw for index in hand for draw in groups[index]]) for hand in hands])

    for phase, seconds in max((share.seconds for share in shares), key=lambda s: sum(s.values())).items():
        timed.seconds[phase] += seconds
    episodes: dict[int, list[Episode]] = {}
    for hand, share in zip(hands, shares, strict=True):
        own = iter(share.episodes)
        episodes |= {index: [next(own) for _ in groups[index]] for index in hand}
        for name, values in share.logged.items():
            progress.logged.setdefault(name, []).extend(values)
    return [episodes[index] for index in range(len(groups))]


def _roll_out(
    job: Job, policy: Policy, sampling: Sampling, key: Key, steps: tuple[int, int], draws: Draws
) -> _Share:
    timed, progress = Stopwatch(), job.rubric.progress
    progress.step, progress.steps = steps
    with timed("sample"), policy.whole():
        episodes = Driver(policy, job.config.prompt, job.table).run(draws, sampling, key) if draws else []
    with timed("grade"):
        episodes = graded(episodes, job.rubric)
    if job.team.leads:  # whose rewards have logged where they should
        return _Share(episodes, timed.seconds, {})
    logged, progress.logged = progress.logged, {}
    return _Share(episodes, timed.seconds, logged)
