"""TRL's GRPOTrainer: it loads the model, makes a recipe, and calls `redink.train`."""

import itertools
import math
import os
import statistics
import tempfile
import time
from collections.abc import Mapping
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import accelerate  # type: ignore[import-untyped]
import huggingface_hub
import transformers
from transformers import trainer_callback, trainer_pt_utils
from transformers.integrations import get_reporting_integration_callbacks
from transformers.trainer_utils import TrainOutput, speed_metrics

from redink import training
from redink.config import Config
from redink.core.errors import InputError
from redink.core.files import write_text
from redink.core.run_folder import RunFolder
from redink.core.terminal import note
from redink.learn.optimizer import schedule_factor
from redink.learn.step import RLTrainer
from redink.model.given import GivenModel
from redink.parallel.launch import deepspeed_hidden, is_main_rank
from redink.recipes import apply_overrides
from redink.trl import attributes, checkpoints, evaluation, prompts
from redink.trl.config import GRPOConfig
from redink.trl.flow import Flow
from redink.trl.loading import load_model, load_tokenizer
from redink.trl.metrics import describe_completions, describe_update
from redink.trl.recipe import count_prompts, in_trls_words, require_same_ends, steps_per_epoch, translate
from redink.trl.rewards import Rewards, Tables
from redink.trl.support import ADAMW_IN_FEWER_BITS, refusal
from redink.trl.tools import ScriptTools


class GRPOTrainer:
    """`model` is trained in place. `redink.train` gets `recipe`, and writes the folder `run`."""

    log_metrics, save_metrics = trainer_pt_utils.log_metrics, trainer_pt_utils.save_metrics

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: GRPOConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: Any = None,
        rollout_func: Any = None,
        environment_factory: Any = None,
    ) -> None:
        unsupported = {
            "optimizers": any(own is not None for own in optimizers),
            "rollout_func": rollout_func,
        }
        for name in (name for name, is_given in unsupported.items() if is_given):
            raise refusal(name)
        name = str(model) if isinstance(model, str | Path) else model.config.name_or_path
        self.args = args = args or GRPOConfig(f"{Path(name).name}-GRPO")
        if not isinstance(args, GRPOConfig):
            raise InputError("`args` is not a GRPOConfig of redink.trl. Import that class from there too.")
        args.settle()
        if args.eval_strategy != "no" and eval_dataset is None:
            raise InputError("eval_strategy is set, and there is no eval_dataset.")
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        self.reward_funcs = list(_as_list(reward_funcs))
        self.reward_processing_classes = _as_list(reward_processing_classes)

        transformers.set_seed(args.seed)
        self._tables = Tables(needs_prompts=not environment_factory)
        self._tools = ScriptTools(tools, environment_factory, self._tables.row)
        self.reward_funcs += self._tools.rewards()
        self.rewards = Rewards(self, self._tables, self._tools)
        self.run: Path | None = None
        self._flow: Flow | None = None
        self.model = self.model_wrapped = load_model(model, args, quantization_config, peft_config)
        self.processing_class = processing_class or load_tokenizer(name, args)
        tokenizer = getattr(self.processing_class, "tokenizer", self.processing_class)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        keys = self._keys(count_prompts(args))  # refuses now what training would
        with in_trls_words():
            stand_ins = {"model": "model", "data": "train_dataset"}
            optim = apply_overrides(Config, stand_ins | {"optim": keys["optim"]}, ()).optim
            schedule_factor(optim, 1, keys["steps"] + optim.warmup)

        self.state, self.control = self._new_state(), trainer_callback.TrainerControl()
        reporting = get_reporting_integration_callbacks(args.report_to)
        callbacks = [trainer_callback.DefaultFlowCallback, *reporting, *(callbacks or ())]
        self.callback_handler = handler = trainer_callback.CallbackHandler(
            [*callbacks, trainer_callback.PrinterCallback], self.model, self.processing_class, None, None
        )
        self.add_callback, self.pop_callback = handler.add_callback, handler.pop_callback
        self.remove_callback = handler.remove_callback
        if args.should_save:
            Path(args.output_dir).mkdir(parents=True, exist_ok=True)
            if args.use_vllm:
                note("use_vllm: redink's own sampler takes vLLM's place, and draws from the same weights.")
            if args.optim in ADAMW_IN_FEWER_BITS:
                note("optim: AdamW keeps its state in 32 bits here, which takes more memory than 8.")
        self.control = handler.on_init_end(args, self.state, self.control)

    def __init_subclass__(cls) -> None:
        for name in dir(cls):
            attributes.refuse_replacing(name, GRPOTrainer)

    def __setattr__(self, name: str, value: Any) -> None:
        if callable(value):
            attributes.refuse_replacing(name, GRPOTrainer)
        attributes.refuse_setting(name)
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        return attributes.plain_setting(self, name)

    def _new_state(self) -> Any:
        return trainer_callback.TrainerState(
            is_local_process_zero=self.is_local_process_zero(),
            is_world_process_zero=self.is_world_process_zero(),
        )

    def _keys(self, rows: int) -> dict[str, Any]:
        self.args.settle()
        if self.reward_funcs != self.rewards.given and not self._flow:  # a script has changed them
            self.rewards = Rewards(self, self._tables, self._tools)
        keys = translate(self.args, self.model, self.rewards.functions, rows, len(self._tools.rewards()))
        keys |= self._tools.keys(keys, self.args.max_tool_calling_iterations) if self._tools else {}
        has_adapter = bool(getattr(self.model, "peft_config", None))
        return {"model": self.model} | keys | ({} if has_adapter else {"lora": None})

    def _data_keys(self, name: str, rows: Any) -> dict[str, Any]:
        data = self._tables.add(name, rows, self._as_prompt)
        is_chat = not isinstance(rows[0].get("prompt"), str)
        tokenizer = prompts.for_chat(self.processing_class) if is_chat else self.processing_class
        return {"data": data, "tokenizer": tokenizer}

    def _as_prompt(self, prompt: Any) -> Any:
        if not prompts.ends_in_answer(prompt):
            return prompt
        if self._tools:
            raise refusal("tools after a prompt that ends in the assistant's message", "Remove that message.")
        return prompts.with_new_turn(prompt, self.processing_class, self.args.chat_template_kwargs or {})

    @property
    def recipe(self) -> dict[str, Any]:
        args, rows = self.args, self.train_dataset
        if rows is None and list(self._tools.factories) == [None]:  # whose `reset` then gives the prompt
            rows = ({"prompt": [{"role": "user", "content": ""}]} for _ in itertools.count())
        if rows is None:
            raise InputError("There is no train_dataset.")
        if isinstance(rows, Mapping):
            raise InputError(f"train_dataset must be rows, such as one split. It has the keys {list(rows)}.")
        if not hasattr(rows, "__len__"):
            if args.max_steps <= 0:
                raise InputError("train_dataset has no length. Set max_steps.")
            rows = rows.shuffle(seed=args.seed) if args.shuffle_dataset and hasattr(rows, "shuffle") else rows
            keys = self._keys(0)
            rollouts = math.ceil(args.max_steps / keys["update"]["epochs"] / keys["update"]["minibatches"])
            rows = list(itertools.islice(rows, rollouts * keys["rollout"]["prompts"]))
        return self._keys(len(rows)) | self._data_keys("train_dataset", rows)

    def train(
        self,
        resume_from_checkpoint: bool | str | os.PathLike[str] | None = None,
        trial: Any = None,
        ignore_keys_for_eval: Any = None,
    ) -> TrainOutput:
        if trial is not None:
            raise refusal("trial", "Put the trial's values in GRPOConfig.")
        args, keys, began = self.args, self.recipe, time.time()
        moves = {}
        if resume_from_checkpoint:
            checkpoint, run = checkpoints.find(resume_from_checkpoint, Path(args.output_dir))
            state = trainer_callback.TrainerState.load_from_json(checkpoint / checkpoints.STATE_FILE)
            state.is_local_process_zero = self.is_local_process_zero()
            state.is_world_process_zero = self.is_world_process_zero()
            if is_main_rank():
                moves = checkpoints.rewind(run, state.global_step)
            GivenModel(self.model, None).give_up_to(run)
            keys["resume"] = run.path
        else:
            if self.state.global_step and args.beta and args.should_save:
                note("The KL is measured from the model as it is now, which an earlier train() has changed.")
            state, keys["out"] = self._new_state(), checkpoints.new_run(Path(args.output_dir))
        epoch_steps = steps_per_epoch(args, len(keys["data"]))
        state.max_steps, state.num_train_epochs = keys["steps"], math.ceil(keys["steps"] / epoch_steps)
        state.train_batch_size = args.per_device_train_batch_size
        state.compute_steps(args, state.max_steps)
        self.state = state
        self._flow = flow = Flow(self, epoch_steps)
        try:
            with in_trls_words():
                training.train(callback=flow, **keys)
        except BaseException as error:
            if isinstance(error, InputError) and not flow.loop:  # refused, with the run as it was
                checkpoints.move_back(moves)
            flow.publish_last()
            raise
        finally:
            self._flow = self.callback_handler.optimizer = self.callback_handler.lr_scheduler = None
        if args.load_best_model_at_end and state.best_model_checkpoint:
            checkpoints.load_weights(self.model, state.best_model_checkpoint)

        steps, loss = len(flow.losses), statistics.fmean(flow.losses or [0.0])
        metrics = speed_metrics("train", began, steps * count_prompts(args), steps) | {"train_loss": loss}
        self.log(metrics)
        self.control = self.callback_handler.on_train_end(args, state, self.control)
        if args.push_to_hub:
            self.push_to_hub()
        return TrainOutput(state.global_step, loss, metrics)

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        rows = self.eval_dataset if eval_dataset is None else eval_dataset
        rows = self.eval_dataset[rows] if isinstance(rows, str) else rows
        if rows is None:
            raise InputError("There is no eval_dataset.")
        if isinstance(rows, Mapping):
            parts = [self.evaluate(own, None, f"{metric_key_prefix}_{name}") for name, own in rows.items()]
            return {name: value for part in parts for name, value in part.items()}
        args, began = self.args, time.time()
        own = self._data_keys("eval_dataset", rows if hasattr(rows, "__len__") else list(rows))
        start = RunFolder(self.run) if self.run and args.beta else None
        keys = self._keys(count_prompts(args)) | own | {"out": args.output_dir}
        trainer: RLTrainer
        opened = nullcontext(self._flow.trainer) if self._flow else evaluation.open_trainer(keys, start)
        with in_trls_words(), opened as trainer:
            context = trainer.context
            require_same_ends(args, context.source.stop_ids)
            tasks = evaluation.read_tasks(own["data"], context) if self._flow else context.train_tasks
            size = args.num_generations_eval or args.num_generations
            groups, update = trainer.measure(tasks, size, self.state.global_step)
            logged = self.rewards.take_logged(context.group)
        found = describe_update(update, args) | describe_completions(groups) | logged
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in found.items()}
        metrics |= speed_metrics(metric_key_prefix, began, len(tasks))
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(args, self.state, self.control, metrics)
        return metrics

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        logs["epoch"] = self.state.epoch
        self.state.log_history.append({**logs, "step": self.state.global_step})
        self.control = self.callback_handler.on_log(self.args, self.state, self.control, logs)

    def write_model(self, folder: str | os.PathLike[str]) -> None:
        with deepspeed_hidden():
            self.model.save_pretrained(os.fspath(folder))
        self.processing_class.save_pretrained(os.fspath(folder))

    def save_model(
        self, output_dir: str | os.PathLike[str] | None = None, _internal_call: bool = False
    ) -> None:
        if self.is_world_process_zero():
            self.write_model(output_dir or self.args.output_dir)

    def save_state(self) -> None:
        if self.is_world_process_zero():
            self.state.save_to_json(Path(self.args.output_dir, checkpoints.STATE_FILE))

    def create_model_card(
        self, model_name: str | None = None, dataset_name: str | None = None, tags: Any = None
    ) -> None:
        if self.is_world_process_zero():
            base = self.model.config.name_or_path
            data = huggingface_hub.ModelCardData(
                base_model=None if Path(base).exists() else base,  # the Hub refuses a path
                datasets=dataset_name,
                tags=["redink", "grpo", *_as_list(tags)],
            )
            title = model_name or Path(self.args.output_dir).name
            text = f"---\n{data.to_yaml()}\n---\n\n# {title}\n\nTrained by GRPO, with redink.\n"
            write_text(Path(self.args.output_dir, "README.md"), text)

    def push_to_hub(
        self,
        commit_message: str = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        **card: Any,
    ) -> Any:
        """Only the model and its card. The rest of output_dir holds prompts and completions."""
        if not self.is_world_process_zero():
            return None
        args, hub = self.args, huggingface_hub.HfApi(token=token or self.args.hub_token)
        name = args.hub_model_id or Path(args.output_dir).absolute().name
        self.hub_model_id = hub.create_repo(name, private=args.hub_private_repo, exist_ok=True).repo_id
        self.create_model_card(**card)
        with tempfile.TemporaryDirectory(dir=args.output_dir) as folder:
            self.write_model(folder)
            write_text(Path(folder, "README.md"), Path(args.output_dir, "README.md").read_text("utf-8"))
            return hub.upload_folder(
                repo_id=self.hub_model_id,
                folder_path=folder,
                commit_message=commit_message,
                revision=revision or args.hub_revision,
            )

    def end(self) -> None:
        """A script's last call, which ends the group of its processes."""
        self.accelerator.end_training()

    def get_num_trainable_parameters(self) -> int:
        return sum(weight.numel() for weight in self.model.parameters() if weight.requires_grad)

    def is_world_process_zero(self) -> bool:
        return is_main_rank()

    def is_local_process_zero(self) -> bool:
        return self.args.local_process_index == 0

    @property
    def reward_func_names(self) -> list[str]:
        return list(self.rewards.functions)

    @property
    def tokenizer(self) -> Any:
        return self.processing_class

    @property
    def optimizer(self) -> Any:
        return self.callback_handler.optimizer

    @property
    def lr_scheduler(self) -> Any:
        return self.callback_handler.lr_scheduler

    @cached_property
    def accelerator(self) -> Any:
        """For a script's own use. Training does not go through it."""
        return accelerate.Accelerator(cpu=self.args.use_cpu)


def _as_list(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
