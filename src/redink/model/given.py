"""A model and a tokenizer that were passed from Python.

redink never runs on them. It writes whatever sets them apart from the files that their name points to, and
loads that like any other model. So nothing is patched into them, and every command can open the run. The two
models share their weights where they can. Any other weight that trains is copied back.
"""

import copy
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import peft
import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoTokenizer, GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from redink.config import Config, trainer_of
from redink.core.errors import InputError
from redink.core.files import write_json, writing
from redink.core.run_folder import RunFolder, resolve_model
from redink.model import quantization
from redink.model.adapter import OWN, plain_name
from redink.model.loading import load_language_model, load_scoring_model
from redink.model.source import BASE_FOLDER, EXTRAS, ModelSource, find_model, is_classifier
from redink.parallel.gradients import gathered
from redink.parallel.launch import deepspeed_hidden

UNNAMED = "the model that was passed"

# Keys of a config that do not change what the model computes.
_INCIDENTAL = ("_", "architectures", "dtype", "quantization_config", "transformers_version", "use_cache")
# For each model that a run has changed in place: that run, and the weights that it changed.
_trained: WeakKeyDictionary[Any, tuple[Path, set[str]]] = WeakKeyDictionary()


class GivenModel:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        """`model` may be a name, and `tokenizer` a name or None."""
        self.model = None if isinstance(model, str | Path) else model
        self._inner = None if self.model is None else _unwrapped(model)
        self.name = str(model) if self._inner is None else self._inner.name_or_path
        self.title = self.name or UNNAMED
        self._adapter = self._inner and _active_adapter(self._inner)
        self.tokenizer = _as_tokenizer(tokenizer)

    @property
    def origin(self) -> str:
        """The model whose training tasks this one has seen."""
        return str(_trained[self._inner][0]) if self._inner and self._inner in _trained else self.name

    def weights(self) -> dict[str, Tensor]:
        """By their names in redink's own load of the model."""
        return {} if self._inner is None else _weights(self._inner, self._adapter)

    @contextmanager
    def named_in(self, config: Config) -> Iterator[Config]:
        """Its `model` loads this one: by its own name, or else from a temporary folder on the run's disk."""
        # Code that has made the model has run already.
        trust = config.trust_remote_code or type(self._inner).__module__.startswith("transformers_modules")
        options = {"trust_remote_code": trust, "writes": trainer_of(config) != "reward-model"}
        out = Path(config.out or "runs").expanduser().absolute()
        parent = next(path for path in (out, *out.parents) if path.is_dir())
        with writing(parent):
            aside = tempfile.TemporaryDirectory(dir=parent, prefix=".starting-model-")
        with aside:
            folder = Path(aside.name, "model").resolve()
            try:
                with writing(folder), deepspeed_hidden():
                    name = self._write(folder, options)
            except InputError as error:
                raise InputError(str(error).replace(str(folder), self.title)) from error
            yield config.model_copy(update={"model": name, "trust_remote_code": trust})

    def _write(self, folder: Path, options: Mapping[str, Any]) -> str:
        named = None
        if self._inner is None:
            named = find_model(self.name, **options)
        elif self.name:
            with suppress(InputError):  # it may have been made in memory, or its files may have gone
                named = find_model(self.name, **options)
        tokenizer = self.tokenizer or (named and named.tokenizer) or _as_tokenizer(self.name or None)
        if tokenizer is None:
            raise InputError("The model has no name to find its tokenizer by. Pass tokenizer= as well.")
        tokenizer.save_pretrained(folder)
        if self._inner is None:
            assert named
            write_json(folder / EXTRAS, {"model": resolve_model(self.name)})
            return self.name if _tokenizes_alike(named.tokenizer, tokenizer) else str(folder)

        self._generation_config().save_pretrained(folder)
        extras = {"trains": self._trainable_names()}
        # transformers names a base after the adapter that it was loaded through.
        base = named.base if named else self.name
        self._write_adapter(folder, base)
        own = {"model": None if self._adapter else base}
        quantized = {"quantization": quantization.settings_of(self._inner.config)}
        write_json(folder / EXTRAS, extras | own | quantized)
        loaded = None
        with suppress(InputError):
            loaded = self._load(source := find_model(str(folder), **options)) if base else None
        if loaded is None or self._difference(loaded):
            del loaded
            write_json(folder / EXTRAS, extras)
            self._write_base(folder / BASE_FOLDER if self._adapter else folder)
            loaded = self._load(source := find_model(str(folder), **options))
        self._require_same_outputs(loaded, source)
        is_as_named = (
            named
            and not (named.adapter or source.adapter or source.trains or source.quantization)
            and (source.base, source.stop_ids) == (named.base, named.stop_ids)
            and _tokenizes_alike(named.tokenizer, tokenizer)
        )
        return self.name if is_as_named else str(folder)

    def _generation_config(self) -> GenerationConfig:
        """redink obeys no other setting, and transformers refuses to save some."""
        own = getattr(self._inner, "generation_config", None)
        return GenerationConfig(eos_token_id=own and own.eos_token_id)

    def _trainable_names(self) -> list[str] | None:
        """None where the user has made no choice: all weights train, or none."""
        assert self._inner
        found = _renamed(dict(self._inner.named_parameters()), self._inner, self._adapter)
        names = [name for name, parameter in found.items() if parameter.requires_grad]
        return names if 0 < len(names) < len(found) else None

    def _write_adapter(self, folder: Path, base: str) -> None:
        if not (self._inner and self._adapter):
            return
        settings = copy.deepcopy(self._inner.peft_config[self._adapter])
        settings.base_model_name_or_path = base or BASE_FOLDER
        # Any other start has changed the base already, and loading must not do so again.
        if isinstance(settings, peft.LoraConfig) and settings.init_lora_weights not in (False, "mica"):
            settings.init_lora_weights = True
        settings.save_pretrained(folder)
        found = peft.get_peft_model_state_dict(self._inner, None, self._adapter, save_embedding_layers=False)
        apart = {f"base_model.model.{name}": w.cpu().contiguous().clone() for name, w in found.items()}
        save_file(apart, folder / "adapter_model.safetensors", {"format": "pt"})

    def _write_base(self, folder: Path) -> None:
        assert self._inner
        model = copy.copy(self._inner)  # saving changes a model's config
        model.config, model.generation_config = copy.deepcopy(model.config), self._generation_config()
        model._hf_peft_config_loaded = False
        weights = {name: w for name, w in self.weights().items() if OWN not in name.split(".")}
        model.state_dict = lambda: weights  # a quantised model ignores the argument of that name
        model.should_save_on_this_rank = lambda _: True  # each process loads its own
        try:
            model.save_pretrained(folder)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        except (RuntimeError, ValueError) as error:
            raise InputError(f"transformers cannot save {UNNAMED}: {error}") from error

    def _load(self, source: ModelSource) -> Any:
        assert self._inner
        load = load_scoring_model if is_classifier(source.config) else load_language_model
        bits = quantization.settings_of(self._inner.config) and source.quantization  # and not the recipe's
        return load(replace(source, min_embeddings=0, quantization=bits), self._inner.dtype).model.eval()

    def _difference(self, loaded: Any, ignored: Collection[str] = ()) -> str | None:
        """The first thing in which it is not `loaded`, but for the values of the `ignored` weights.

        Exact, since a small update is lost in rounding.
        """
        assert self._inner
        if _settings(loaded.config.to_dict()) != _settings(self._inner.config.to_dict()):
            return "its config"
        own, others = self.weights(), _weights(loaded, OWN)
        for name in sorted(own.keys() | others.keys()):
            if ".quant_state." in name:  # which also holds the dtype of computing
                continue
            if name not in own or name not in others or own[name].shape != others[name].shape:
                return name
            if name not in ignored and not own[name].equal(others[name].to(own[name])):
                return name
        return None if _scales(self._inner, self._adapter) == _scales(loaded, OWN) else "its lora_alpha"

    @torch.no_grad()
    def _require_same_outputs(self, loaded: Any, source: ModelSource) -> None:
        """Or the run would train and export another model than the user's."""
        inner = self._inner
        assert inner
        # Running bitsandbytes' own layers may rearrange their weights. A reward model's head is new.
        if source.quantized or source.classifies or not inner.can_generate():
            return
        ids = torch.arange(8)[None] % len(source.tokenizer)
        modes = [(module, module.training) for module in inner.modules()]
        try:
            theirs = inner.eval()(input_ids=ids.to(inner.device)).logits.cpu()
        finally:
            for module, mode in modes:
                module.training = mode
        ours = loaded(input_ids=ids).logits
        gap = (theirs.float().log_softmax(-1) - ours.float().log_softmax(-1)).abs().mean()
        if gap > (0.01 if inner.dtype == torch.float32 else 0.3):
            raise InputError(
                f"The model computes something that its weights and config do not hold (its log-probs are "
                f"{gap:.2g} off), so no checkpoint could hold it. Remove the hook, patch or replaced layer."
            )

    def require_start_of(self, run: RunFolder, source: ModelSource, *, writes: bool) -> None:
        """Refuses unless this is the model of `run`, as it began or as the run has trained it since."""
        options = {"trust_remote_code": source.trust_remote_code, "writes": writes}
        if self.tokenizer and not _tokenizes_alike(self.tokenizer, source.tokenizer):
            what: str | None = "its tokenizer or chat template"
        elif self._inner is None:
            named = find_model(self.name, **options)
            what = None if (named.base, named.adapter) == (source.base, source.adapter) else "its files"
        else:
            what = self._difference(self._load(source), self._replaced_by(run))
            saved = (find_model(str(path), **options) for path in reversed(run.saved_checkpoints()))
            if what and any(not self._difference(self._load(checkpoint)) for checkpoint in saved):
                what = None
        if what:
            raise InputError(
                f"This is not the model that {run.path} began with: it differs in {what}. Pass that one. In "
                "redink.train, model= and tokenizer= may be left out, since the run has stored them."
            )

    def _replaced_by(self, run: RunFolder) -> set[str]:
        """The weights that resuming may overwrite: those that the run wrote, or an untrained adapter's."""
        if self.is_trained_by(run):
            return _trained[self._inner][1]
        factors = {name: w for name, w in self.weights().items() if ".lora_" in name}
        is_trained = any(w.any() for name, w in factors.items() if ".lora_B." in name)
        return set() if is_trained else set(factors)

    def give_up_to(self, run: RunFolder) -> None:
        """Let resuming `run` overwrite the weights that train, whatever they hold."""
        assert self._inner
        found = _renamed(self._inner.state_dict(keep_vars=True), self._inner, self._adapter)
        _trained[self._inner] = run.path.resolve(), {name for name, w in found.items() if w.requires_grad}

    def is_trained_by(self, run: RunFolder) -> bool:
        return self._inner is not None and _trained.get(self._inner, (None,))[0] == run.path.resolve()

    def takes(self, parameters: Mapping[str, Tensor]) -> bool:
        """Whether it has a place for every weight that trains. A plain model has none for an adapter."""
        own = self.weights()
        is_merged = self._adapter and not any(OWN in name.split(".") for name in parameters)
        shapes = (
            (getattr(own.get(plain_name(name)), "shape", None), p.shape) for name, p in parameters.items()
        )
        return not is_merged and all(theirs == ours for theirs, ours in shapes)

    def rounds(self, parameters: Mapping[str, Tensor]) -> bool:
        """Whether it holds any of them in fewer bits than they train in."""
        own = self.weights()
        return any(own[plain_name(name)].element_size() < 4 for name in parameters)

    def share(self, parameters: Mapping[str, Tensor], run: RunFolder) -> None:
        """Have `parameters` train in its memory, where it has their dtype and device."""
        own = self.weights()
        pairs = [(ours, own[plain_name(name)]) for name, ours in parameters.items()]
        pairs = [
            (a, b) for a, b in pairs if (a.dtype, a.device, a.stride()) == (b.dtype, b.device, b.stride())
        ]
        if not all(ours.equal(theirs) for ours, theirs in pairs):  # a resumed run loads its start first
            self.update(parameters, run)
        for ours, theirs in pairs:
            ours.data = theirs

    @torch.no_grad()
    def update(self, parameters: Mapping[str, Tensor], run: RunFolder) -> None:
        """If the weights are sharded, every process must call this at once."""
        own = self.weights()
        written = {own[plain_name(name)].data_ptr() for name in parameters}
        _trained[self._inner] = run.path.resolve(), {n for n, w in own.items() if w.data_ptr() in written}
        for name, parameter in parameters.items():
            own[plain_name(name)].copy_(gathered(parameter.detach()))


def remember_run(model: Any, run: RunFolder) -> None:
    """Of a model that was loaded from it, in case that is passed to another run."""
    _trained[_unwrapped(model)] = run.path.resolve(), set()


def _unwrapped(model: Any) -> Any:
    for wrapper in ("_orig_mod", "module"):  # torch.compile's, and DistributedDataParallel's
        model = getattr(model, "_modules", {}).get(wrapper, model)
    if isinstance(model, peft.PeftModel):
        if model.active_peft_config.is_prompt_learning:
            raise InputError("redink cannot run prompt or prefix tuning. Pass a LoRA adapter or a model.")
        model = model.get_base_model()
    if not isinstance(model, PreTrainedModel):
        raise InputError(
            f"model= takes a name, or a transformers or PEFT model, not a {type(model).__name__}."
        )
    if any(parameter.is_meta for parameter in model.parameters()):
        raise InputError("Some of the model's weights are offloaded or not loaded. Pass its name instead.")
    return model


def _active_adapter(model: Any) -> str | None:
    layers = [layer for layer in model.modules() if isinstance(layer, BaseTunerLayer)]
    if any(layer.merged or layer.disable_adapters or len(layer.active_adapters) != 1 for layer in layers):
        raise InputError(
            "The model must have exactly one active adapter, which is not merged. Choose one with "
            "set_adapter, or pass what merge_and_unload returns."
        )
    return layers[0].active_adapters[0] if layers else None


def _scales(model: Any, adapter: str | None) -> list[float]:
    return [
        layer.scaling[adapter]
        for layer in model.modules()
        if isinstance(layer, LoraLayer) and adapter in layer.scaling
    ]


def _weights(model: Any, adapter: str | None) -> dict[str, Tensor]:
    return _renamed(model.state_dict(), model, adapter)


def _renamed(weights: Mapping[str, Tensor], model: Any, adapter: str | None) -> dict[str, Tensor]:
    """With `adapter` as the only one, under the name that redink gives it."""
    others = set(getattr(model, "peft_config", ())) - {adapter}
    return {
        plain_name(".".join(OWN if part == adapter else part for part in name.split("."))): weight
        for name, weight in weights.items()
        if others.isdisjoint(name.split("."))
    }


def _settings(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _settings(value) if isinstance(value, Mapping) else value
        for key, value in config.items()
        if not str(key).startswith(_INCIDENTAL)
        and key not in ("bos_token_id", "eos_token_id", "pad_token_id")
    }


def _as_tokenizer(tokenizer: Any) -> Any:
    if isinstance(tokenizer, str | Path):
        try:
            return AutoTokenizer.from_pretrained(resolve_model(str(tokenizer)))
        except (OSError, ValueError, InputError) as error:
            raise InputError(
                f"Cannot load a tokenizer from '{tokenizer}'. Pass one as tokenizer=."
            ) from error
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # of a processor
    if not isinstance(tokenizer, PreTrainedTokenizerBase | None):
        raise InputError(f"tokenizer= takes a transformers tokenizer, not a {type(tokenizer).__name__}.")
    return tokenizer


def _tokenizes_alike(first: Any, second: Any) -> bool:
    """redink pads nothing with a tokenizer, so the pad token does not count."""
    traits = [
        (t.chat_template, t.get_vocab(), t.bos_token_id, t.eos_token_id, t.encode("A b,\n 12 é"))
        for t in (first, second)
    ]
    return traits[0] == traits[1]
