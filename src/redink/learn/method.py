"""What the loop needs of a way to learn."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from redink.learn.optimizer import Optimizer


@dataclass(frozen=True)
class StepResult:
    metrics: dict[str, Any]
    episodes: Sequence[Mapping[str, Any]] = ()  # as the run folder stores them


class Method(Protocol):
    optimizer: Optimizer

    def step(self, step: int) -> StepResult: ...

    def state(self) -> dict[str, Any]:
        """A copy, as JSON, of all that carries over from step to step besides the optimiser's tensors."""

    def load_state(self, state: Mapping[str, Any]) -> None: ...
