"""A sequence classifier being trained to give one score."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from peft.tuners.lora import LoraLayer
from torch import Tensor

from redink.config import Config
from redink.errors import InputError
from redink.model.classifier import classify, load_classifier
from redink.model.learner import Learner, add_adapter, checkpoint_layers
from redink.model.reading import Inputs
from redink.model.source import ModelSource


class RewardModel(Learner):
    """Dropout stays off: a pair's two sides are to differ in their words alone."""

    def __init__(self, source: ModelSource, config: Config, note: Callable[[str], None]) -> None:
        super().__init__(source, config)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)  # for the new head
            self.model, new = _load(source, self.dtype if config.lora else torch.float32)
        trunk = f"{self.model.base_model_prefix}."
        if lost := [name for name in new if name.startswith(trunk) and ".pooler." not in name]:
            raise InputError(f"'{source.base}' lacks the weights {min(lost)}. Download or save it again.")
        if not new:
            note("Training continues the model's own score.")
        head = [p for name, p in self.model.named_parameters() if name in new or not name.startswith(trunk)]
        if config.lora:
            add_adapter(self.model.base_model, config.lora, config.seed)
        self.model.to(self.device).eval()
        for parameter in head:
            parameter.requires_grad_().data = parameter.data.float()
        self.parameters = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        if config.gradient_checkpointing:
            checkpoint_layers(self.model)

    def score(self, rows: Sequence[Inputs]) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            return classify(self.model, rows)[:, 0]

    @torch.no_grad()
    def save(self, folder: Path) -> None:
        """A whole classifier, with any adapter folded in, that transformers loads alone."""
        weights = {
            name.replace(".base_layer.", "."): weight.to("cpu", torch.float32)
            for name, weight in self.model.state_dict().items()
            if ".lora_" not in name
        }
        for name, layer in self.model.named_modules():
            if isinstance(layer, LoraLayer):
                change = layer.get_delta_weight("default").cpu()
                weights[f"{name}.weight"] = weights[f"{name}.weight"] + change
        self.model.save_pretrained(folder, state_dict=weights)
        self.source.tokenizer.save_pretrained(folder)


def _load(source: ModelSource, dtype: torch.dtype) -> tuple[Any, set[str]]:
    """The model with one output, and the names of its weights that start from nothing."""
    model, new = load_classifier(
        source.base,
        num_labels=1,
        problem_type=None,
        ignore_mismatched_sizes=True,  # another classifier's head, of several labels
        dtype=dtype,
        trust_remote_code=source.trust_remote_code,
    )
    if source.adapter:
        adapter = PeftConfig.from_pretrained(source.adapter)
        if adapter.task_type == "CAUSAL_LM":  # PEFT would ask this model to generate
            adapter.task_type = None
        PeftModel.from_pretrained(model, source.adapter, config=adapter).merge_and_unload()
        model.requires_grad_()
    settings, tokenizer = model.config.get_text_config(), source.tokenizer
    if tokenizer.pad_token is None:  # so that the saved model takes batches
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    settings.pad_token_id = tokenizer.pad_token_id
    return model, new
