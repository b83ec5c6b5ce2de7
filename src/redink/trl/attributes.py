"""Which attributes of TRL's trainer a script may read, and which it may not replace."""

from typing import Any

import transformers

from redink.trl.support import refusal

# Scripts replace these parts of TRL's trainer, as they do those of transformers', and its copies of settings.
_TRL_PARTS = ("_generate", "_calculate_rewards", "_compute_loss", "_get_per_token_logps", "_tokenize_prompts")
_TRL_SETTINGS = """
    beta chat_template_kwargs entropy_coef epsilon_high epsilon_low generation_config generation_kwargs
    importance_sampling_level loss_type mask_truncated_completions max_completion_length min_p
    max_tool_calling_iterations multi_objective_aggregation num_generations num_generations_eval
    num_iterations off_policy_mask_threshold ref_model repetition_penalty reward_weights scale_rewards
    shuffle_dataset temperature top_entropy_quantile top_k top_p
""".split()  # noqa: SIM905
_FALLBACKS = {"epsilon_high": "epsilon", "num_generations_eval": "num_generations"}
_TRL_OBJECTS = ("data_collator", "lr_scheduler", "optimizer", "rollout_func", "tools")


def refuse_replacing(name: str, ours: type) -> None:
    is_theirs = hasattr(transformers.Trainer, name) or name.startswith(_TRL_PARTS)
    is_ours = hasattr(ours, name) or name.startswith("__") or name.endswith("_callback")
    if is_theirs and not is_ours:
        raise refusal(f"replacing GRPOTrainer.{name}", "See docs/algorithms.md#your-own-objective.")


def refuse_setting(name: str) -> None:
    if name in _TRL_SETTINGS:
        raise refusal(f"setting trainer.{name}", "Set it in GRPOConfig.")
    if name in _TRL_OBJECTS:
        raise refusal(f"setting trainer.{name}")


def plain_setting(trainer: Any, name: str) -> int | float | str:
    """TRL's copies of plain settings. A change inside any other, such as a list, would go unnoticed."""
    if name in _TRL_SETTINGS:
        value = getattr(trainer.args, name.removesuffix("_low"), None)
        if value is None and name in _FALLBACKS:
            value = getattr(trainer.args, _FALLBACKS[name])
        if isinstance(value, int | float | str):
            return value
    raise AttributeError(f"redink.trl's GRPOTrainer has no {name!r}. docs/trl.md lists what it has.")
