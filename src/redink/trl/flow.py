"""transformers' callbacks on redink's loop. They decide when to log, evaluate, save and stop."""

import math
import statistics
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from transformers.trainer_utils import rotate_checkpoints

from redink.core.errors import InputError
from redink.core.run_folder import step_of
from redink.core.terminal import note
from redink.learn.context import RunContext
from redink.learn.loop import Controller, Loop
from redink.learn.step import RLTrainer
from redink.model.given import GivenModel
from redink.trl import checkpoints
from redink.trl.metrics import describe_completions, describe_update
from redink.trl.recipe import require_same_ends
from redink.trl.support import refusal

# TRL reads these anew at every step. It too takes no notice of a change to `beta`, `temperature` and others.
_READ_EACH_STEP = """
    delta gradient_accumulation_steps max_grad_norm sapo_temperature_neg sapo_temperature_pos
    steps_per_generation use_bias_correction_kl vespo_k_neg vespo_k_pos vespo_lambda_neg vespo_lambda_pos
""".split()  # noqa: SIM905
_RATES = "the optimizer's lr"


class Flow(Controller):
    """One call of `train`."""

    def __init__(self, owner: Any, epoch_steps: int) -> None:
        """`owner` is the GRPOTrainer."""
        self._owner, self._epoch_steps, self._args = owner, epoch_steps, owner.args
        self._window: dict[str, list[float]] = defaultdict(list)  # since the last log
        self._last: dict[str, Any] = {}
        self._saved, self._in_epoch = owner.state.global_step, False
        self._in_force: dict[str, Any] = {}
        self.losses: list[float] = []
        self.loop: Loop | None = None

    @property
    def trainer(self) -> RLTrainer:
        assert self.loop and isinstance(self.loop.trainer, RLTrainer)
        return self.loop.trainer

    def _event(self, name: str) -> None:
        owner = self._owner
        owner.control = getattr(owner.callback_handler, name)(self._args, owner.state, owner.control)

    def _settings(self) -> dict[str, Any]:
        rates = [group["lr"] for group in self.trainer.optimizer.adam.param_groups]
        own = {f"args.{name}": getattr(self._args, name) for name in _READ_EACH_STEP}
        return own | {_RATES: rates}

    def begin(self, loop: Loop) -> None:
        self.loop, owner = loop, self._owner
        owner.run = loop.folder.path
        if not GivenModel(owner.model, None).takes(self.trainer.optimizer.parallel.weights):
            raise InputError(
                "The tokenizer has tokens that the model has no embedding for, so trainer.model could not "
                "hold what is trained. Call model.resize_token_embeddings(len(tokenizer)) first."
            )
        require_same_ends(self._args, self.trainer.context.source.stop_ids)
        _end_where_training_does(owner.model, self.trainer.context)
        adam = owner.callback_handler.optimizer = self.trainer.optimizer.adam
        rates = SimpleNamespace(get_last_lr=lambda: [group["lr"] for group in adam.param_groups])
        owner.callback_handler.lr_scheduler = rates
        adam.register_step_pre_hook(lambda *_: self._event("on_pre_optimizer_step"))
        adam.register_step_post_hook(lambda *_: self._event("on_optimizer_step"))
        self._in_force = self._settings()
        self._event("on_train_begin")
        if self._args.eval_on_start:
            owner.evaluate()

    def resume_command(self, step: int) -> str:
        if not step or self._args.save_strategy == "no":
            return "trainer.train(), which begins a new run from the weights of trainer.model"
        return f"trainer.train(resume_from_checkpoint={str(self._checkpoint(step))!r})"

    def _checkpoint(self, step: int) -> Path:
        return Path(self._args.output_dir, f"checkpoint-{step}")

    def before_step(self) -> None:
        if not self._in_epoch:
            self._in_epoch = True
            self._event("on_epoch_begin")
        self._event("on_step_begin")
        for name in (name for name, value in self._settings().items() if value != self._in_force[name]):
            raise refusal(f"changing {name} during training", "Set it in GRPOConfig.")

    def __call__(self, metrics: dict[str, Any]) -> None:
        owner, state, rollout = self._owner, self._owner.state, self.trainer.rollout
        assert self.loop and rollout
        state.global_step, state.epoch = metrics["step"], metrics["step"] / self._epoch_steps
        found = describe_update(metrics, self._args) | owner.rewards.take_logged(self.trainer.context.group)
        if rollout.step == state.global_step:
            found |= describe_completions(rollout.groups)
            state.num_input_tokens_seen += sum(len(e.tokens) for group in rollout.groups for e in group)
        for name, value in found.items():
            self._window[name].append(value)
        self._last = metrics
        self._in_force[_RATES] = self._settings()[_RATES]  # as the schedule has set them
        self.losses.append(metrics["loss"])

        self._event("on_step_end")
        self._obey()
        ends_epoch = state.global_step % self._epoch_steps == 0
        if owner.control.should_epoch_stop and not (ends_epoch or owner.control.should_training_stop):
            raise refusal("a callback that sets should_epoch_stop", "It may set should_training_stop.")
        if ends_epoch or owner.control.should_training_stop:
            self._in_epoch = False
            self._event("on_epoch_end")
            self._obey()
        # A callback may act on the main process alone.
        if any(self.trainer.context.group.all_gather(owner.control.should_training_stop)):
            self.loop.stop()

    def _obey(self) -> None:
        owner, state = self._owner, self._owner.state
        if owner.control.should_log and self._window:
            logs = {name: statistics.fmean(values) for name, values in self._window.items()}
            latest = {"grad_norm": self._last.get("grad_norm", math.nan), "learning_rate": self._last["lr"]}
            self._window.clear()
            owner.log({"loss": logs["loss"], **latest, "num_tokens": state.num_input_tokens_seen, **logs})
            if self._args.log_completions and state.is_world_process_zero:
                self._show_completions()
        if owner.control.should_evaluate:
            is_best = self._is_best(owner.evaluate())
            if self._args.save_strategy == "best":
                owner.control.should_save = is_best
        if owner.control.should_save:
            assert self.loop
            self.loop.save()
            self._publish(state.global_step)
            self.trainer.context.group.all_gather(None)  # so that every process finds it there
            self._event("on_save")

    def _show_completions(self) -> None:
        assert self.trainer.rollout
        episodes = [episode for group in self.trainer.rollout.groups for episode in group]
        for episode in episodes[: self._args.num_completions_to_print]:
            note(f"{episode.task.id}, reward {episode.score}: {episode.attempt().answer!r}")

    def _is_best(self, metrics: dict[str, float]) -> bool:
        args, state = self._args, self._owner.state
        if args.metric_for_best_model is None:
            return False
        name = f"eval_{args.metric_for_best_model.removeprefix('eval_')}"
        if name not in metrics:
            raise InputError(f"metric_for_best_model names {name}, and there are: {', '.join(metrics)}.")
        sign = 1 if args.greater_is_better else -1
        if state.best_metric is not None and sign * metrics[name] <= sign * state.best_metric:
            return False
        state.best_metric, state.best_global_step = metrics[name], state.global_step
        return True

    def _publish(self, step: int) -> None:
        assert self.loop
        args, state, self._saved = self._args, self._owner.state, step
        folder = self._checkpoint(step)
        if state.best_global_step == step:
            state.best_model_checkpoint = str(folder)
        self._owner.save_model(str(folder), _internal_call=True)  # which a subclass may add to
        if state.is_world_process_zero:
            folder.mkdir(exist_ok=True)
            then = replace(state, global_step=step, epoch=step / self._epoch_steps)
            then.save_to_json(folder / checkpoints.STATE_FILE)
            checkpoints.link(folder, self.loop.folder)
            # By age, or the higher numbers of an earlier run would outlast this one's.
            rotate_checkpoints(args.output_dir, args.save_total_limit, state.best_model_checkpoint, True)

    def publish_last(self) -> None:
        """After an error or Ctrl-C, on which the loop saves its last finished step."""
        saved = self.loop.folder.saved_checkpoints() if self.loop else []
        if saved and step_of(saved[-1]) > self._saved and self._args.save_strategy != "no":
            self._publish(step_of(saved[-1]))


def _end_where_training_does(model: Any, context: RunContext) -> None:
    """For `generate`. A base model's own settings often lack the token that ends a turn of its template."""
    tokenizer, ends = context.source.tokenizer, set(context.source.stop_ids)
    if template := context.codec.template(context.train_tasks[0]):
        ending = tokenizer.encode(template.ending, add_special_tokens=False)
        ends.update([token for token in ending if token in tokenizer.added_tokens_decoder][-1:])
    settings = model.generation_config
    own = settings.eos_token_id if isinstance(settings.eos_token_id, list) else [settings.eos_token_id]
    if ends - set(own):
        settings.eos_token_id = sorted(ends)
    if settings.pad_token_id is None:
        settings.pad_token_id = tokenizer.pad_token_id
