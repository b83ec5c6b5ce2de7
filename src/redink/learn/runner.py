"""From a checked recipe to a running loop, in a new folder or an old one."""

import itertools
from pathlib import Path
from typing import Any

import torch

from redink.config import Config
from redink.errors import InputError
from redink.learn.job import Job, open_job
from redink.learn.loop import Callback, Loop
from redink.model.policy import Policy
from redink.runs import checkpoints, lifecycle
from redink.runs.files import writing
from redink.runs.folder import RunFolder, step_of
from redink.terminal import note


def start(config: Config, name: str, callback: Callback | None) -> tuple[RunFolder, dict[str, Any]]:
    with open_job(config) as job:
        policy = load_policy(job)
        # Only now, so that a recipe that cannot start leaves nothing behind.
        run = RunFolder(config.out or lifecycle.new_folder(name))
        with lifecycle.owning(run):
            lifecycle.create(run, job.config, job.fingerprint(), describe_device(policy))
            note(f"Training for {job.steps:,} steps in {run.path}")
            return run, Loop(job, policy, run, None).run(callback)


def resume(run: RunFolder, config: Config, callback: Callback | None) -> dict[str, Any]:
    """The caller owns the run."""
    with open_job(config) as job:
        if job.fingerprint() != run.info()["data"]:
            raise InputError(
                f"The tasks are not those that {run.path} began with. Restore them, or start a new run "
                f"from its weights with model={run.path}"
            )
        damaged = {path: fault for path in run.saved_checkpoints() if (fault := checkpoints.damage(path))}
        checkpoint = next((p for p in reversed(run.saved_checkpoints()) if p not in damaged), None)
        done = step_of(checkpoint) if checkpoint else 0
        if done > job.steps:
            raise InputError(f"{run.path} has already made {done} steps. Set steps= to more than that.")
        policy = load_policy(job)
        for path, fault in damaged.items():
            note(f"{path} is damaged ({fault}), and was moved to {_set_aside(path).name}.")
        note(f"Continuing {run.path} from {f'step {done}' if done else 'its start'} to step {job.steps}")
        lifecycle.rewind(run, done)
        lifecycle.write_config(run, job.config)
        return Loop(job, policy, run, checkpoint).run(callback)


def _set_aside(checkpoint: Path) -> Path:
    names = (checkpoint.with_name(f"damaged-{number}-{checkpoint.name}") for number in itertools.count(1))
    with writing(checkpoint):
        return checkpoint.rename(next(name for name in names if not name.exists()))


def load_policy(job: Job) -> Policy:
    for line in job.tasks.notes:
        note(line)
    policy = Policy(job.source, job.config, note)
    trained = sum(parameter.numel() for parameter in policy.parameters.values())
    note(f"{job.config.model} on {describe_device(policy)}, with {trained:,} weights to train")
    note(
        f"Tasks: {len(job.train_tasks):,} for training, {len(job.tasks.valid):,} for validation, "
        f"{len(job.tasks.test):,} for testing"
    )
    return policy


def describe_device(policy: Policy) -> str:
    device = policy.device
    names = {"cpu": f"{torch.get_num_threads()} CPU threads", "mps": "Apple GPU"}
    name = names.get(device.type) or torch.cuda.get_device_name(device)
    return f"{name} in {str(policy.dtype).removeprefix('torch.')}"
