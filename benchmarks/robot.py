"""Simulated worlds a second on one core, with parsing, the sandbox, judging and marks included.

.venv/bin/python benchmarks/robot.py [--programs 300] [--repeats 5]

The programs are the built-in references, each graded once a repeat. redink and its workers are pinned to the
same core, and the cases take turns.
"""

import argparse
import os
import statistics
import time
from contextlib import ExitStack

from redink.config import RewardConfig, SandboxConfig, Source
from redink.data.loading import load_tasks
from redink.records import Attempt
from redink.verifiers.catalog import make_verifier
from redink.verifiers.protocol import Progress

CASES = {
    "`goal`, the tasks' own worlds": ("goal", {}),
    "`feasible`, 20 inferred worlds (the default)": ("feasible", {"infer": True}),
    "`feasible`, 100 inferred worlds": ("feasible", {"infer": True, "worlds": 100}),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=300)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    tasks = load_tasks(Source(source="builtin:robot", limit=args.programs))
    attempts = [Attempt(task=task, answer=task.data["solution"]) for task in tasks]

    seconds, worlds = {case: [] for case in CASES}, {}
    with ExitStack() as stack:
        verifiers = {}
        for case, (name, options) in CASES.items():
            reward = RewardConfig(**options)
            verifiers[case] = make_verifier(name, reward, SandboxConfig(workers=1), 300, Progress())
            stack.callback(verifiers[case].close)
            verifiers[case].prepare(tasks)
        for _ in range(args.repeats):
            for case, verifier in verifiers.items():
                began = time.perf_counter()
                verdicts = verifier.grade(attempts)
                seconds[case].append(time.perf_counter() - began)
                worlds[case] = sum(len(verdict.tests) for verdict in verdicts)

    print("| reward | worlds a program | programs a second | worlds a second (slowest to fastest) |")
    print("|---" * 4 + "|")
    for case, times in seconds.items():
        middle, count = statistics.median(times), worlds[case]
        print(
            f"| {case} | {count / len(tasks):.3g} | {len(tasks) / middle:,.0f} "
            f"| {count / middle:,.0f} ({count / max(times):,.0f} to {count / min(times):,.0f}) |"
        )


if __name__ == "__main__":
    main()
