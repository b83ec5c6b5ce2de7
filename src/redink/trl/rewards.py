"""A script's data sets and rewards. redink sees only prompts, so it reads no column in a way of its own."""

import inspect
import math
import statistics
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from redink.backends.cudnn import without_cudnn_attention
from redink.core.errors import InputError
from redink.core.run_folder import resolve_model
from redink.parallel.group import ProcessGroup
from redink.recipes import named_rewards
from redink.trl.loading import on_device
from redink.trl.support import refusal
from redink.trl.tools import ScriptTools

_NO_PROMPT = [{"role": "user", "content": ""}]  # an environment's `reset` adds to it


class Tables:
    """Data sets by name. A task's id is "NAME:ROW"."""

    def __init__(self, *, needs_prompts: bool = True) -> None:
        self._needs_prompts = needs_prompts
        self._tables: dict[str, Any] = {}

    def add(self, name: str, rows: Any, as_prompt: Callable[[Any], Any]) -> list[dict[str, Any]]:
        """Returns the rows for redink."""
        if not len(rows):
            raise InputError(f"{name} has no rows.")
        if not isinstance(rows[0], Mapping) or (self._needs_prompts and "prompt" not in rows[0]):
            raise InputError(f"{name} has no `prompt` column. Add one, of texts or of chat messages.")
        for column in ("image", "images"):
            if rows[0].get(column):
                raise refusal(f"the `{column}` column of {name}", "redink trains on text alone.")
        self._tables[name] = rows
        each = rows if hasattr(rows, "__iter__") else map(rows.__getitem__, range(len(rows)))
        prompts = (as_prompt(row.get("prompt", _NO_PROMPT)) for row in each)
        return [{"id": f"{name}:{number}", "prompt": prompt} for number, prompt in enumerate(prompts)]

    def row(self, task_id: str) -> dict[str, Any]:
        return {name: value for name, [value] in self.columns([task_id]).items()}

    def columns(self, ids: Sequence[str]) -> dict[str, list[Any]]:
        places = {own: own.rpartition(":") for own in ids}
        rows = {own: self._tables[name][int(number)] for own, (name, _, number) in places.items()}
        names = dict.fromkeys(name for row in rows.values() for name in row)
        return {name: [deepcopy(rows[own].get(name)) for own in ids] for name in names}


class Rewards:
    """`functions` are for the recipe. Each calls one of the script's with what TRL would give it."""

    def __init__(self, trainer: Any, tables: Tables, tools: ScriptTools) -> None:
        self._trainer, self._tables, self._tools = trainer, tables, tools
        self._logged: dict[str, list[float]] = defaultdict(list)
        self.given = given = list(trainer.reward_funcs)
        tokenizers = trainer.reward_processing_classes + [None] * len(tools.rewards())
        tokenizers = tokenizers if trainer.reward_processing_classes else [None] * len(given)
        if not given or len(tokenizers) != len(given):
            raise InputError("Give one or more reward_funcs, and as many reward_processing_classes if any.")
        functions = [
            _scoring(reward, tokenizer, trainer.args) if isinstance(reward, str | nn.Module) else reward
            for reward, tokenizer in zip(given, tokenizers, strict=True)
        ]
        self.functions = {name: self._adapt(own["use"]) for name, own in named_rewards(functions).items()}

    def take_logged(self, group: ProcessGroup) -> dict[str, float]:
        """The means of what the rewards have logged since the last call. Every rank calls this at once."""
        found: dict[str, list[float]] = defaultdict(list)
        for name, values in (item for logged in group.all_gather(self._logged) for item in logged.items()):
            found[name] += values
        self._logged.clear()
        return {name: statistics.fmean(values) for name, values in found.items()}

    def _adapt(self, function: Callable[..., Any]) -> Callable[..., Any]:
        parameters = inspect.signature(function).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

        def reward(
            id: list[str],
            completions: list[Any],
            completion_ids: list[list[int]],
            instances: Sequence[str] = (),
        ) -> Any:
            columns = self._tables.columns(id)
            prompts = columns.pop("prompt", None)
            columns.pop("completion", None)
            if prompts:
                completions = list(map(_in_form_of, prompts, completions))
            arguments: dict[str, Any] = {} if self._trainer.args.remove_unused_columns else columns
            arguments |= {
                "prompts": prompts,
                "completions": completions,
                "completion_ids": completion_ids,
                "trainer_state": self._trainer.state,
                "log_metric": lambda name, value: self._logged[name].append(float(value)),
                "log_extra": lambda column, values: None,
            }
            if instances:
                arguments["environments"], arguments["prompts"] = self._tools.played(instances)
            result = function(**{k: v for k, v in arguments.items() if takes_any or k in parameters})
            return _awaited(result) if inspect.isawaitable(result) else _without_nan(result)

        return reward


def _in_form_of(prompt: Any, completion: Any) -> Any:
    """Messages, for messages that redink was given as text."""
    is_written_out = isinstance(prompt, list) and isinstance(completion, str)
    return [{"role": "assistant", "content": completion}] if is_written_out else completion


async def _awaited(result: Awaitable[Any]) -> Any:
    return _without_nan(await result)


def _without_nan(scores: Any) -> Any:
    """To TRL, NaN means what None does."""
    if isinstance(scores, str | Mapping) or not isinstance(scores, Iterable):
        return scores  # for the verifier to explain
    return [None if hasattr(score, "__float__") and math.isnan(score) else score for score in scores]


def _scoring(model: Any, tokenizer: Any, args: Any) -> Callable[..., list[float]]:
    """A sequence classifier as a reward: its first logit for the prompt with the completion."""
    trust = {"trust_remote_code": args.trust_remote_code}
    if isinstance(model, str):
        options = trust | {k: v for k, v in (args.model_init_kwargs or {}).items() if k != "revision"}
        place = resolve_model(model)
        model = AutoModelForSequenceClassification.from_pretrained(place, num_labels=1, **options)
    tokenizer = tokenizer or AutoTokenizer.from_pretrained(model.config.name_or_path, **trust)
    on_device(model, args).eval()

    def text(prompt: Any, completion: Any) -> str:
        if isinstance(prompt, str):
            return prompt + completion
        options = args.chat_template_kwargs or {}
        return tokenizer.apply_chat_template(prompt + completion, tokenize=False, **options)

    @torch.no_grad()
    @without_cudnn_attention()
    def score(prompts: list[Any], completions: list[Any]) -> list[float]:
        # One at a time, which needs no padding token.
        texts = map(text, prompts, completions)
        inputs = (tokenizer(own, return_tensors="pt", add_special_tokens=False) for own in texts)
        return [float(model(**own.to(model.device)).logits[0, 0]) for own in inputs]

    score.__name__ = model.config.name_or_path.rstrip("/").rpartition("/")[2] or "reward_model"
    return score
