"""From a checked recipe to a running loop, in a new folder or an old one."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from redink.backends.devices import choose_device, choose_dtype
from redink.config import Config, is_rl, trainer_of, uses_critic, with_defaults
from redink.config.presets import sets_ratio
from redink.core.errors import InputError
from redink.core.run_folder import RunFolder, step_of
from redink.core.terminal import counted, note
from redink.learn.context import RunContext, open_context
from redink.learn.held_out import HeldOut
from redink.learn.loop import Callback, Loop, progress_at
from redink.learn.observations import refuse_long_observations
from redink.learn.resume import newest_sound_checkpoint, prepare_folder
from redink.model.given import GivenModel, remember_run
from redink.model.loading import load_language_model, load_scoring_model, share_frozen_weights
from redink.model.policy import Policy
from redink.model.quantization import width
from redink.model.reward_model import RewardModel
from redink.model.source import find_model
from redink.model.trainable import TrainableModel
from redink.parallel.distributed import join_group
from redink.runs import checkpoints, lifecycle, lineage
from redink.runs.stored_recipe import write_config
from redink.runs.trackers import log_in
from redink.verifiers.reward_model import reward_model_of


def start(
    config: Config, name: str, callback: Callback | None, given: GivenModel | None = None
) -> tuple[RunFolder, dict[str, Any]]:
    with open_in_group(config, given) as context, ExitStack() as owned:
        if context.group.is_main:
            refuse_long_observations(context)
            log_in(config.trackers)
        model, path = load_model(context, config.model), Path()
        if context.group.is_main:
            _pin_models(context)
            # Only now, so that a recipe that cannot start leaves nothing behind.
            run = RunFolder(path := Path(config.out or lifecycle.new_folder(name)))
            owned.enter_context(lifecycle.owning(run))
            identity = context.identity() | {"model": model.fingerprint()}
            lifecycle.create(run, identity, describe_device(model))
            if context.config.model != config.model:  # a temporary folder
                old, new = Path(context.config.model), lifecycle.keep_model(run, Path(context.config.model))
                model.source = context.source.moved(old, new)
                stored = context.config.model_copy(update={"model": str(new)})
                context = replace(context, source=model.source, config=stored)
            lineage.record(run, given.origin if given else config.model, context.train_tasks)
            write_config(run, context.config)  # last, since it shows that the run has begun
            note(f"Training for {counted(context.steps, 'step')} in {run.path}")
        run = RunFolder(context.group.broadcast(path))
        return run, _train(context, model, run, None, callback, given)


def resume(
    run: RunFolder, config: Config, callback: Callback | None, given: GivenModel | None = None
) -> dict[str, Any]:
    """On the main rank, the caller owns the run."""
    with open_in_group(config, resumed=run) as context:
        checkpoint = None
        if context.group.is_main:
            checkpoint, damaged = _find_checkpoint(run, context)
            log_in(config.trackers)
            if given:
                given.require_start_of(run, context.source, writes=_writes(context.config))
        source = replace(context.source.as_run_by(run), in_memory=given.weights() if given else {})
        context = replace(context, source=source)
        model = load_model(in_dtype_of(run, context))
        if context.group.is_main:
            model.require_start_of(run)
            _pin_models(context)
            prepare_folder(run, context, HeldOut(context, run), damaged)
            done, steps = progress_at(context, checkpoint)
            note(f"Continuing {run.path} from {f'step {done}' if done else 'its start'} to step {steps}")
        return _train(context, model, run, checkpoint, callback, given)


def _train(
    context: RunContext,
    model: TrainableModel,
    run: RunFolder,
    checkpoint: Path | None,
    callback: Callback | None,
    given: GivenModel | None,
) -> dict[str, Any]:
    _join(context, model)
    if given and given.takes(model.parameters):
        if given.rounds(model.parameters):
            context.note(
                "The model that was passed is in 16 bits, which can round a small update away. The "
                f"checkpoints in {run.path} keep it."
            )
        if not context.group.sharded:
            given.share(model.parameters, run)
        update = partial(given.update, model.parameters, run)
        return Loop(context, model, run, checkpoint, on_weights=update).run(callback)
    if given and given.model is not None:
        context.note("The model that was passed stays as it is. The trained one is the result's .model.")
    return Loop(context, model, run, checkpoint).run(callback)


def load_trained(run: RunFolder, config: Config, given: GivenModel | None) -> Any:
    """The run's chosen checkpoint as an ordinary transformers or PEFT model."""
    if given and given.is_trained_by(run):
        return given.model
    source = find_model(str(run.path), trust_remote_code=config.trust_remote_code, writes=_writes(config))
    device = choose_device(config.device)
    dtype = choose_dtype(config.dtype, device)
    if source.classifies:
        loaded = load_scoring_model(source, dtype)
    else:
        loaded = load_language_model(source, dtype, device=device)
    remember_run(loaded.model, run)
    if given and loaded.adapter:
        share_frozen_weights(loaded.model, replace(source, in_memory=given.weights()), device)
    return (loaded.adapter.peft if loaded.adapter else loaded.model).to(device).eval()


def _writes(config: Config) -> bool:
    return trainer_of(config) != "reward-model"


def _find_checkpoint(run: RunFolder, context: RunContext) -> tuple[Path | None, dict[Path, str]]:
    if context.tasks_hash() != run.info()["data"]:
        raise InputError(
            f"The tasks are not those that {run.path} began with. Restore them, or start a new run "
            f"from its weights with model={run.path}"
        )
    checkpoint, damaged = newest_sound_checkpoint(run)
    if checkpoint and step_of(checkpoint) > (context.config.steps or math.inf):
        raise InputError(
            f"{run.path} has already made {step_of(checkpoint)} steps. Set steps= to more than that."
        )
    return checkpoint, damaged


@contextmanager
def open_in_group(
    config: Config, given: GivenModel | None = None, resumed: RunFolder | None = None
) -> Iterator[RunContext]:
    config = with_defaults(config)
    with join_group(config.parallel, choose_device(config.device)) as group, ExitStack() as opened:
        separate_critic = uses_critic(config) and config.critic.separate
        if group.sharded and (separate_critic or config.trainer == "reward-model"):
            what = "critic.separate" if separate_critic else "A reward model"
            raise InputError(f"{what} cannot be trained with sharded weights. Set parallel=ddp.")
        if given:
            config = opened.enter_context(given.named_in(config))
        left_out = group.broadcast(resumed.info().get("left_out") if resumed and group.is_main else None)
        context = opened.enter_context(open_context(config, group, left_out))
        yield replace(context, source=replace(context.source, in_memory=given.weights() if given else {}))


def _join(context: RunContext, model: TrainableModel) -> None:
    """Each rank has read the recipe's files for itself, so they must be shown to be the same."""
    if context.group.size > 1:
        found = context.group.all_gather({"tasks": context.tasks_hash(), "weights": model.fingerprint()})
        for rank, hashes in enumerate(found):
            if differing := [name for name in hashes if hashes[name] != found[0][name]]:
                raise InputError(
                    f"Process {rank} has other {differing[0]} than the first. Give all the same files."
                )
    model.join(context.group)


def _pin_models(context: RunContext) -> None:
    sources = filter(None, (context.source, context.teacher))
    for name in filter(None, (*(s.adapter or s.base for s in sources), reward_model_of(context.config))):
        checkpoints.pin(Path(name))


def in_dtype_of(run: RunFolder, context: RunContext) -> RunContext:
    """`auto` keeps the meaning that it had when the run began, whichever machine it goes on with."""
    if context.config.dtype != "auto":
        return context
    dtype = context.group.broadcast(run.dtype() if context.group.is_main else None)
    return replace(context, config=context.config.model_copy(update={"dtype": dtype}))


def load_model(context: RunContext, name: str | None = None) -> TrainableModel:
    group, tasks, say = context.group, context.tasks, context.note
    for line in tasks.notes:
        say(line)
    is_scorer = context.objective.trainer == "reward-model"
    model = RewardModel(context.source, context.config, say) if is_scorer else load_policy(context)
    if group.size > 1:
        held = "a part" if group.sharded else "a copy"
        rest = " and, by DeepSpeed, a part of the optimizer" if group.mode == "deepspeed" else ""
        say(f"{group.size} processes, each with {held} of the weights{rest}")
    trained = sum(parameter.numel() for parameter in model.parameters.values())
    if is_rl(context.config):
        _note_surprises(context)
    say(f"{name or context.config.model} on {describe_device(model)}, with {trained:,} weights to train")
    say(
        f"Tasks: {len(context.train_tasks):,} for training, {len(tasks.valid):,} for validation, "
        f"{len(tasks.test):,} for testing"
    )
    return model


def load_policy(context: RunContext) -> Policy:
    config = context.config
    is_measured = not is_rl(config) or config.kl.measure or config.kl.coef > 0
    teaches = config.teacher is not None and config.teacher.is_self and config.teacher.policy == "start"
    has_reference = is_measured or teaches or "reference" in context.objective.needs
    return Policy(context.source, config, context.note, has_reference=has_reference)


def _note_surprises(context: RunContext) -> None:
    config, say = context.config, context.note
    if config.lora and config.lora.dropout and not config.update.dropout:
        say("lora.dropout is off in RL, where the trainer must score the policy that sampled.")
    has_one_update = config.update.epochs == config.update.minibatches == 1
    if has_one_update and sets_ratio(config.model_dump(include={"loss"})):
        say(
            "With update.minibatches=1 a step has one update, in which every ratio is 1, so loss.ratio "
            "and the clips have no effect."
        )
    if config.kl.coef and context.objective.defaults.get("kl.coef") == 0:
        say(f"The recipe adds kl.coef={config.kl.coef} to {config.algorithm}, which has no KL of its own.")


def describe_device(model: TrainableModel) -> str:
    device = model.device
    names = {"cpu": f"{torch.get_num_threads()} CPU threads", "mps": "Apple GPU"}
    name = names.get(device.type) or torch.cuda.get_device_name(device)
    bits = f" over {width(model.source.quantized)} weights" if model.source.quantized else ""
    return f"{name} in {str(model.dtype).removeprefix('torch.')}{bits}"
