"""Every key of a recipe, with its default. docs/recipes.md explains them."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from redink.records import Split

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]


def _as_text(value: Any) -> Any:
    # A folder called 2024 arrives from YAML as a number.
    return str(value) if isinstance(value, Path | int) and not isinstance(value, bool) else value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Location = Annotated[str, BeforeValidator(_as_text), Field(min_length=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Source(Section):
    """Where tasks come from. A bare string stands for `{source: ...}`."""

    source: Location  # a file, a folder, a Hub data set or builtin:NAME
    split: Split | None = None  # default: the split that suits the use, if the source has splits
    where: dict[str, Any] = {}  # keep tasks whose field has this value, or one of a list of values
    limit: Count | None = None
    weight: Positive = 1.0

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return value if isinstance(value, dict | Source) else {"source": value}


Sources = Annotated[list[Source], BeforeValidator(_as_list), Field(min_length=1)]


class RewardConfig(Section):
    """A bare number stands for `{weight: ...}`. Other keys are the reward's own options."""

    model_config = ConfigDict(extra="allow")

    weight: float = 1.0
    use: Any = None  # "file.py:function", "module:function", or from Python the function itself

    @model_validator(mode="before")
    @classmethod
    def _from_shorthand(cls, value: Any) -> Any:
        if isinstance(value, dict | RewardConfig):
            return value
        return {"use": value} if callable(value) or ":" in str(value) else {"weight": value}


class SandboxConfig(Section):
    confine: bool = True
    workers: Count | None = None  # default: one a core
    timeout: Positive = 10.0  # seconds
    memory_mb: Count = 2048


class PromptConfig(Section):
    system: str | None = None
    template: str = "{prompt}"
    opening: str = ""
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_as_list)] = []
    chat: bool = True
    max_tokens: Count | None = None


class RolloutConfig(Section):
    prompts: Count = 4
    group: Count = 8
    max_tokens: Count = 192
    temperature: Positive = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=0)] = 0
    no_signal: Literal["keep", "skip", "redraw"] = "keep"
    redraws: Count = 3


class LoraConfig(Section):
    rank: Count = 16
    alpha: Positive = 32.0
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    target_modules: Annotated[list[str], BeforeValidator(_as_list), Field(min_length=1)] | None = None


class OptimConfig(Section):
    lr: NonNegative | None = None  # default: 3e-4 for an adapter, 1e-6 for all weights
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.999)
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.0
    warmup: Annotated[int, Field(ge=0)] = 0
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    max_grad_norm: Positive | None = 1.0


class UpdateConfig(Section):
    epochs: Count = 1
    minibatches: Count = 1


class AdvantageConfig(Section):
    estimator: Literal["group", "leave-one-out"] | None = None  # default: the algorithm's
    scale: bool | None = None  # divide by the group's standard deviation; default: the algorithm's


class LossConfig(Section):
    clip_low: Annotated[float, Field(ge=0, le=1)] = 0.2
    clip_high: NonNegative = 0.2
    ratio: Literal["token", "sequence"] = "token"
    normalize: Literal["token", "sequence", "constant"] = "token"
    mask_truncated: bool = False


class KLConfig(Section):
    coef: NonNegative = 0.04
    estimator: Literal["k1", "k3"] = "k3"


class EvalConfig(Section):
    data: Sources | None = None  # picks the best checkpoint; "auto" takes it from the training data's source
    test: Sources | None = None  # reported before and after; "auto" likewise
    every: Count = 20
    max_tokens: Count | None = None  # default: rollout.max_tokens


class CheckpointConfig(Section):
    every: Count = 10


class Config(Section):
    """A whole recipe."""

    model: Location
    data: Sources
    algorithm: Literal["grpo", "rloo"] = "grpo"
    rewards: dict[str, RewardConfig] = {}
    steps: Count | None = None
    epochs: Positive | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    out: Location | None = None

    device: str = "auto"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    fast: bool = True
    token_budget: Count | None = None
    max_logprob_gap: Positive | None = None
    reward_timeout: Positive = 300.0
    trust_remote_code: bool = False

    prompt: PromptConfig = PromptConfig()
    rollout: RolloutConfig = RolloutConfig()
    lora: LoraConfig | None = LoraConfig()
    optim: OptimConfig = OptimConfig()
    update: UpdateConfig = UpdateConfig()
    advantage: AdvantageConfig = AdvantageConfig()
    loss: LossConfig = LossConfig()
    kl: KLConfig = KLConfig()
    eval: EvalConfig | None = None
    checkpoint: CheckpointConfig = CheckpointConfig()
    sandbox: SandboxConfig = SandboxConfig()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("both steps and epochs are set; keep one")
        if self.rollout.group < 2:
            raise ValueError(
                f"{self.algorithm} compares answers to one prompt; set rollout.group to 2 or more"
            )
        if self.update.minibatches > self.rollout.prompts * self.rollout.group:
            raise ValueError(
                "update.minibatches exceeds the answers of a step (rollout.prompts x rollout.group)"
            )
        return self
