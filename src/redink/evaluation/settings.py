"""The keys that `redink eval` takes. docs/evaluation.md explains them."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from redink.config import Count, Location, RewardConfig, SandboxConfig, Sources
from redink.evaluation.sampling import SamplingSettings


class EvalSettings(SamplingSettings):
    data: Annotated[Sources, Field(max_length=1)]
    k: Annotated[list[Count], BeforeValidator(lambda k: k if isinstance(k, list | tuple) else [k])] = Field(
        []
    )
    out: Location | None = None
    sandbox: SandboxConfig = SandboxConfig()
    rewards: dict[str, RewardConfig] = Field({})  # options of the benchmark's check
    baseline: bool = True


# Keys that mean nothing when the answers are already written.
SAMPLING_KEYS = frozenset(SamplingSettings.model_fields)
