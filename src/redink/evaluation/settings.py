"""The keys that `redink eval` takes. docs/evaluation.md explains them."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from redink.config import (
    Count,
    Location,
    NonNegative,
    PromptConfig,
    RewardConfig,
    SandboxConfig,
    Section,
    Sources,
)

DEFAULT_TEMPERATURE = 0.8  # for several samples a task


class EvalSettings(Section):
    data: Annotated[Sources, Field(max_length=1)]
    n: Annotated[int, Field(ge=1, le=100_000)] = 1
    k: Annotated[list[Count], BeforeValidator(lambda k: k if isinstance(k, list | tuple) else [k])] = Field(
        []
    )
    temperature: NonNegative | None = None
    max_tokens: Count = 768  # as EvalPlus allows
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    out: Location | None = None
    prompt: PromptConfig = PromptConfig()  # only the keys that were set count
    sandbox: SandboxConfig = SandboxConfig()
    rewards: dict[str, RewardConfig] = Field({})  # options of the benchmark's check
    baseline: bool = True

    device: str = "auto"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    fast: bool = True
    token_budget: Count | None = None
    trust_remote_code: bool = False

    @property
    def sampling_temperature(self) -> float:
        if self.temperature is not None:
            return self.temperature
        return 0.0 if self.n == 1 else DEFAULT_TEMPERATURE

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.n > 1 and self.temperature == 0:
            raise ValueError(f"at temperature 0 all {self.n} samples are the same; raise it, or set n=1")
        return self


# Keys that mean nothing when the answers are already written.
SAMPLING_KEYS = frozenset(EvalSettings.model_fields) - {"data", "k", "out", "sandbox", "rewards", "baseline"}
