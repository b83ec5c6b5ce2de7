"""Programs for a service robot, checked by a simulator."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from redink.domains.robot.formats import FORMATS, starter
from redink.domains.robot.roboeval.checkout import BENCHMARK as ROBOEVAL
from redink.registry import Benchmark, Domain


def _generated_tasks() -> Iterable[Mapping[str, Any]]:
    from redink.domains.robot.suite import generate

    return generate()


DOMAIN = Domain(
    name="robot",
    check="goal",
    rewards={
        "goal": "redink.domains.robot.rewards:GoalVerifier",
        "feasible": "redink.domains.robot.rewards:FeasibleVerifier",
    },
    recipes={"robot": Path(__file__).parent / "recipes" / "robot.yaml"},
    formats=FORMATS,
    suites={"robot": _generated_tasks},
    benchmarks=(Benchmark(name="robot", source="builtin:robot", split="test"), ROBOEVAL),
    starter=starter,
)
