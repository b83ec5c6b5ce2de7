"""From GRPOConfig's arguments to a recipe's keys."""

import math
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from redink.core.errors import InputError, RedinkError
from redink.trl import objective
from redink.trl.config import GRPOConfig
from redink.trl.support import refusal

_NEVER = 10**9  # steps, or seconds
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_PLAIN_GENERATION = {
    "do_sample": True,
    **dict.fromkeys(("num_beams", "num_return_sequences", "typical_p"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size"), 0),
}
_IDLE_GENERATION = ("bos_token_id", "cache_implementation", "disable_compile", "pad_token_id", "use_cache")
_ARGUMENT_OF = {
    **{f"rollout.{name}": name for name in _SAMPLING},
    "rollout.max_tokens": "max_completion_length",
    "rollout.group": "num_generations",
    "prompt.max_tokens": "max_prompt_length",
    "prompt.chat_template_kwargs": "chat_template_kwargs",
    "prompt.stop": "stop_strings",
    "kl.coef": "beta",
    "loss.clip_low": "epsilon",
    "loss.clip_high": "epsilon_high",
    "loss.entropy": "entropy_coef",
    "optim.lr": "learning_rate",
    "optim.eps": "adam_epsilon",
    "optim.warmup": "warmup_steps",
    "optim.weight_decay": "weight_decay",
    "optim.max_grad_norm": "max_grad_norm",
    "optim.schedule": "lr_scheduler_type",
    "optim.schedule_options": "lr_scheduler_kwargs",
}


@contextmanager
def in_trls_words() -> Iterator[None]:
    """A message that names a recipe's key names instead the argument that it came from."""
    try:
        yield
    except RedinkError as error:
        error.args = (re.sub(r"\w+\.\w+", lambda key: _ARGUMENT_OF.get(key[0], key[0]), str(error)),)
        raise


def count_prompts(args: GRPOConfig) -> int:
    """Of one generation batch."""
    return (args.generation_batch_size or 0) // args.num_generations


def steps_per_epoch(args: GRPOConfig, rows: int) -> int:
    if rows < count_prompts(args):
        raise InputError(
            f"train_dataset has {rows} rows, and one generation batch takes {count_prompts(args)} prompts. "
            "Lower per_device_train_batch_size or gradient_accumulation_steps."
        )
    micro_batches = rows // count_prompts(args) * (args.steps_per_generation or 1) * args.num_iterations
    return math.ceil(micro_batches / args.gradient_accumulation_steps)


def translate(
    args: GRPOConfig, model: Any, rewards: Mapping[str, Any], rows: int, added: int = 0
) -> dict[str, Any]:
    """Every key but the model, the tokenizer, the data and the folder. The last `added` rewards weigh 1."""
    steps = args.max_steps
    if steps <= 0:
        steps = math.ceil(args.num_train_epochs * steps_per_epoch(args, rows))
    generations, update = _updates(args)
    weights = dict.fromkeys(rewards, 1.0) | _weights(args, list(rewards)[: len(rewards) - added])
    sampling, stop = _sampling(args)
    has_dropout, has_own_dropout = (False, False) if args.disable_dropout else _dropout(model)
    epsilon_high = args.epsilon if args.epsilon_high is None else args.epsilon_high
    balancing = getattr(model.config.get_text_config(), "router_aux_loss_coef", None)
    if balancing and args.router_aux_loss_coef is None:
        raise refusal("the load-balancing loss of this model's experts", "Set router_aux_loss_coef=0.")
    return {
        "algorithm": f"{objective.__name__}:GRPO",
        "steps": steps,
        "seed": args.seed,
        "device": "cpu" if args.use_cpu else "auto",
        "dtype": "auto" if args.bf16 or args.fp16 or model.dtype != torch.float32 else "float32",
        "fast": not has_own_dropout,
        "gradient_checkpointing": bool(args.gradient_checkpointing),
        "trust_remote_code": args.trust_remote_code,
        # redink would not call a reward of weight 0, and TRL calls and logs it.
        "rewards": {
            n: {"use": use, "weight": weights[n] or sys.float_info.min} for n, use in rewards.items()
        },
        "reward_timeout": _NEVER,
        "prompt": {
            "chat": False,  # a text stays as it is, and messages get the chat template
            "frame_messages": False,
            "chat_template_kwargs": args.chat_template_kwargs or {},
            "max_tokens": args.max_prompt_length,
            "stop": stop,
        },
        "rollout": {
            "prompts": count_prompts(args) * generations,
            "group": args.num_generations,
            "shuffle": bool(args.shuffle_dataset),
            "drop_last": generations == 1,
            **sampling,
        },
        "update": update | {"as_steps": True, "dropout": has_dropout},
        "kl": {"coef": args.beta, "measure": False},
        "loss": {
            "clip_low": args.epsilon,
            "clip_high": epsilon_high,
            "ratio": args.importance_sampling_level,
            "entropy": args.entropy_coef,
            "options": {name: getattr(args, name) for name in objective.ARGUMENTS}
            | {
                "cap": epsilon_high,
                "generation_prompts": count_prompts(args),
                "micro_batch": args.per_device_train_batch_size,
                "reward_weights": weights,
                "uncorrected_beta": 0.0 if args.use_bias_correction_kl else args.beta,
            },
        },
        "optim": {
            "lr": args.learning_rate,
            "betas": (args.adam_beta1, args.adam_beta2),
            "eps": args.adam_epsilon,
            "weight_decay": args.weight_decay,
            "decay_vectors": False,
            "warmup": args.get_warmup_steps(steps),
            "schedule": f"transformers:{getattr(args.lr_scheduler_type, 'value', args.lr_scheduler_type)}",
            "schedule_options": args.lr_scheduler_kwargs or {},
            "max_grad_norm": args.max_grad_norm if (args.max_grad_norm or 0) > 0 else None,
        },
        # The callbacks say when to save. The run's last step is saved in any case, hence one more.
        "checkpoint": {"every": _NEVER, "keep": args.save_total_limit + 1 if args.save_total_limit else None},
    }


def _updates(args: GRPOConfig) -> tuple[int, dict[str, int]]:
    """The generation batches in one rollout, and how it is split into updates."""
    accumulated, generated = args.gradient_accumulation_steps, args.steps_per_generation or 1
    if generated % accumulated == 0:
        return 1, {"epochs": args.num_iterations, "minibatches": generated // accumulated}
    # Passes over one generation batch within one update all have the same gradient, so one is enough.
    passes, rest = divmod(accumulated, generated)
    if not rest and args.num_iterations % passes == 0:
        return 1, {"epochs": args.num_iterations // passes, "minibatches": 1}
    if not rest and passes % args.num_iterations == 0:
        return passes // args.num_iterations, {"epochs": 1, "minibatches": 1}
    raise refusal(
        f"steps_per_generation={generated} with gradient_accumulation_steps={accumulated}",
        "An update would straddle two generation batches. Make the first a multiple of the second.",
    )


def _weights(args: GRPOConfig, names: list[str]) -> dict[str, float]:
    weights = [1.0] * len(names) if args.reward_weights is None else args.reward_weights
    if len(weights) != len(names):
        raise InputError(f"There are {len(weights)} reward_weights for {len(names)} reward_funcs.")
    return dict(zip(names, map(float, weights), strict=True))


def _sampling(args: GRPOConfig) -> tuple[dict[str, Any], Any]:
    """The keys of `rollout`, and the stop texts."""
    keys = {name: getattr(args, name) for name in _SAMPLING}
    keys["max_tokens"], stop = args.max_completion_length, []
    given: Any = args.generation_kwargs or {}
    for name, value in given.items():
        if name in _SAMPLING:
            keys[name] = value
        elif name in ("max_new_tokens", "max_tokens"):
            keys["max_tokens"] = value
        elif name == "stop_strings":
            stop = value
        elif name == "eos_token_id":
            continue  # which require_same_ends checks
        elif name not in _IDLE_GENERATION and value not in (None, _PLAIN_GENERATION.get(name)):
            raise refusal(f"generation_kwargs[{name!r}]")
    if keys["max_tokens"] is None:
        raise refusal("max_completion_length=None", "Set it to a number of tokens.")
    return keys | {"top_k": max(keys["top_k"] or 0, 0), "min_p": keys["min_p"] or 0.0}, stop


def require_same_ends(args: GRPOConfig, ends: Collection[int]) -> None:
    """`ends` are the tokens at which the run's sampler stops."""
    given: Any = args.generation_kwargs or {}
    asked = given.get("eos_token_id", list(ends))
    if set(asked if isinstance(asked, list | tuple) else [asked]) != set(ends):
        raise refusal(
            f"generation_kwargs['eos_token_id']={asked}",
            f"Completions end at {sorted(ends)}. Add others to model.generation_config.eos_token_id.",
        )


def _dropout(model: Any) -> tuple[bool, bool]:
    """Whether it has any, and whether it has some besides its adapter's."""
    names = [name for name, layer in model.named_modules() if isinstance(layer, nn.Dropout) and layer.p]
    names += ["attention"] if getattr(model.config.get_text_config(), "attention_dropout", 0) else []
    return bool(names), any("lora_dropout" not in name for name in names)
