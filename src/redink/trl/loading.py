"""A script's model and tokenizer, loaded and placed as TRL would."""

from pathlib import Path
from typing import Any

import peft
import transformers

from redink.core.errors import InputError
from redink.core.run_folder import resolve_model
from redink.core.terminal import note


def load_model(model: Any, args: Any, quantization_config: Any, peft_config: Any) -> Any:
    if isinstance(model, str | Path):
        options = {"trust_remote_code": args.trust_remote_code, **(args.model_init_kwargs or {})}
        options.setdefault("dtype", options.pop("torch_dtype", None) or "float32")
        if quantization_config is not None:
            if options.get("quantization_config") is not None:
                raise InputError("quantization_config is also in model_init_kwargs. Keep one.")
            options["quantization_config"] = quantization_config
        model = transformers.AutoModelForCausalLM.from_pretrained(resolve_model(str(model)), **options)
    elif args.model_init_kwargs or quantization_config is not None:
        note("The model is loaded already, so model_init_kwargs and quantization_config do not apply to it.")
    if peft_config is not None:
        if isinstance(model, peft.PeftModel):
            raise InputError("The model has an adapter already. Merge that first, or leave out peft_config.")
        model = peft.get_peft_model(model, peft_config)
    return on_device(model, args)


def load_tokenizer(name: str, args: Any) -> Any:
    if not name:
        raise InputError("The model has no name to find its tokenizer by. Pass processing_class as well.")
    given = args.model_init_kwargs or {}
    return transformers.AutoTokenizer.from_pretrained(
        resolve_model(name),
        padding_side="left",
        revision=given.get("revision"),
        trust_remote_code=given.get("trust_remote_code", args.trust_remote_code),
    )


def on_device(model: Any, args: Any) -> Any:
    is_placed = getattr(model, "hf_device_map", None) or getattr(model, "is_quantized", False)
    return model if is_placed else model.to(args.device)
