"""What each algorithm is: a set of defaults, and the kind of data that it learns from."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from redink.config import Config


def _preset(estimator: str, *, scale: bool, whiten: bool, kl: tuple[str, str], epochs: int) -> dict[str, Any]:
    return {
        "advantage": {"estimator": estimator, "scale": scale, "whiten": whiten},
        "kl": {"estimator": kl[0], "placement": kl[1]},
        "update": {"epochs": epochs},
    }


# An algorithm is only a set of defaults, for the keys of a recipe that are otherwise None.
PRESETS: dict[str, dict[str, Any]] = {
    "grpo": _preset("group", scale=True, whiten=False, kl=("k3", "loss"), epochs=1),
    "rloo": _preset("leave-one-out", scale=False, whiten=False, kl=("k3", "loss"), epochs=1),
    "ppo": _preset("gae", scale=False, whiten=True, kl=("k1", "reward"), epochs=2),
    "sft": {},
}
PAIRED = ("dpo", "reward-model")  # these learn from preference pairs


def is_rl(config: "Config") -> bool:
    """Whether it learns from answers that it samples, and not from those in its data."""
    return config.algorithm not in ("sft", *PAIRED)


def uses_critic(config: "Config") -> bool:
    if not is_rl(config) or config.advantage.use is not None:
        return False
    return (config.advantage.estimator or PRESETS[config.algorithm]["advantage"]["estimator"]) == "gae"


def dependent_defaults(algorithm: str, *, lora: bool) -> dict[str, dict[str, Any]]:
    all_weights = 1e-5 if algorithm == "reward-model" else 1e-6  # a new head has far to go
    return PRESETS.get(algorithm, {}) | {"optim": {"lr": 3e-4 if lora else all_weights}}


def with_defaults(config: "Config") -> "Config":
    """`config` with the defaults that depend on other keys filled in."""
    defaults = dependent_defaults(config.algorithm, lora=config.lora is not None)
    sections = {}
    for name, values in defaults.items():
        section = getattr(config, name)
        sections[name] = section.model_copy(
            update={k: v for k, v in values.items() if getattr(section, k) is None}
        )
    return config.model_copy(update=sections)
