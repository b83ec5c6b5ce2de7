"""What can be known of a model before its weights load: where it is, its config and its tokenizer."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
)
from transformers.utils import find_adapter_config_file

from redink.errors import InputError
from redink.runs.folder import resolve_model


@dataclass(frozen=True, kw_only=True)
class ModelSource:
    base: str  # the Hub name or folder of the full weights
    adapter: str | None  # a PEFT adapter on top of them
    config: Any
    tokenizer: Any
    stop_ids: frozenset[int]
    trust_remote_code: bool
    served_length: int | None = None  # a sampling server's limit, where that is below the model's

    @property
    def context_length(self) -> int | None:
        return self.served_length or getattr(self.config.get_text_config(), "max_position_embeddings", None)


def find_model(name: str, *, trust_remote_code: bool = False, writes: bool = True) -> ModelSource:
    """`name` is a Hub name, a folder of weights or of an adapter, a run or a checkpoint.

    Unless it `writes`, it is to be a reward model, and may also be an encoder or a classifier.
    """
    place = resolve_model(name)
    trust = {"trust_remote_code": trust_remote_code}
    try:
        adapter_file = find_adapter_config_file(place)
        base = (
            json.loads(Path(adapter_file).read_text())["base_model_name_or_path"] if adapter_file else place
        )
        config = AutoConfig.from_pretrained(base, **trust)
        own_tokenizer = (Path(place) / "tokenizer_config.json").is_file()
        tokenizer = AutoTokenizer.from_pretrained(place if own_tokenizer else base, **trust)
    except (OSError, ValueError, KeyError) as error:
        raise InputError(_cannot_load(name, error)) from error
    _require_kind(name, config, writes=writes)
    require_tokenizer(name, tokenizer)
    return ModelSource(
        base=base,
        adapter=place if adapter_file else None,
        config=config,
        tokenizer=tokenizer,
        stop_ids=_stop_ids(base, config, tokenizer),
        trust_remote_code=trust_remote_code,
    )


def require_tokenizer(name: str, tokenizer: Any) -> None:
    """Where its files are missing, transformers makes one that knows no words."""
    if set(tokenizer.encode("def", add_special_tokens=False)) <= {tokenizer.unk_token_id}:
        raise InputError(f"'{name}' has no tokenizer. Save one into its folder with save_pretrained.")


def is_classifier(config: Any) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def _require_kind(name: str, config: Any, *, writes: bool) -> None:
    kind = "CausalLM" if writes else "SequenceClassification"
    known = MODEL_FOR_CAUSAL_LM_MAPPING if writes else MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    remote = f"AutoModelFor{kind}" in getattr(config, "auto_map", {})
    if config.is_encoder_decoder or not (remote or type(config) in known):
        wanted = "a causal language model" + ("" if writes else " or an encoder")
        raise InputError(f"'{name}' is a {config.model_type} model. Set model= to {wanted}.")
    if writes and is_classifier(config):
        raise InputError(
            f"'{name}' is a classifier, which writes no text. Set model= to a causal language model. "
            "A reward model goes in rewards.reward_model.model."
        )


def _cannot_load(name: str, error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return f"The model '{name}' comes with code of its own. If you trust it, set trust_remote_code=true."
    cause = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
    return (
        f"Cannot load the model '{name}': {cause:.200}. Set model= to a Hub name such as "
        "HuggingFaceTB/SmolLM2-135M-Instruct, a model's folder, a run or a checkpoint."
    )


def _stop_ids(base: str, config: Any, tokenizer: Any) -> frozenset[int]:
    """Every id that ends a turn. Nothing else of the model's generation settings is obeyed."""
    named = [tokenizer.eos_token_id, getattr(config.get_text_config(), "eos_token_id", None)]
    with suppress(OSError):
        named.append(GenerationConfig.from_pretrained(base).eos_token_id)
    return frozenset(i for ids in named if ids is not None for i in (ids if isinstance(ids, list) else [ids]))


def choose_device(name: str) -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        return torch.device(next(kind for kind, there in available.items() if there))
    kind, _, index = name.partition(":")
    if not available.get(kind) or (
        index and not (index.isdigit() and int(index) < torch.cuda.device_count())
    ):
        there = ", ".join(kind for kind, there in available.items() if there)
        raise InputError(f"There is no device '{name}' here. Set device= to auto or one of: {there}.")
    return torch.device(name)


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name == "auto":
        native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float32
    return {"float32": torch.float32, "bfloat16": torch.bfloat16}[name]
