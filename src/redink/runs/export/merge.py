"""Folding an adapter into the weights beneath it."""

from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.utils import logging

from redink.model.source import ModelSource, is_classifier


def merged_model(source: ModelSource, dtype: str) -> Any:
    """A plain transformers model on the CPU. The sum is taken in float32 and rounded to `dtype` after."""
    logging.disable_progress_bar()
    kind = AutoModelForSequenceClassification if is_classifier(source.config) else AutoModelForCausalLM
    model = kind.from_pretrained(source.base, dtype=torch.float32, trust_remote_code=source.trust_remote_code)
    if source.adapter:
        peft = PeftModel.from_pretrained(model, source.adapter, torch_device="cpu")
        _untie_adapted_embeddings(model)
        model = peft.merge_and_unload()
    return model.to(getattr(torch, dtype))


def _untie_adapted_embeddings(model: Any) -> None:
    """Merging into a matrix that is both embedding and head would change the one that had no adapter too."""
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    embedding, head = (getattr(layer, "base_layer", layer) for layer in layers)
    if head.weight is embedding.weight and (embedding, head) != layers:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = False
