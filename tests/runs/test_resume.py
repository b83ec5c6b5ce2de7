"""A run that is broken off and resumed must equal one that never was."""

import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
import time
from collections import Counter
from multiprocessing import forkserver

import pytest
from steps import no_live_report  # noqa: F401
from toy import hashed, held_out, lines, recipe, train_and_halt, untimed_metrics, write_tasks

import redink
from redink import InputError, RedinkError
from redink.runs import checkpoints

STATEFUL = {
    "grpo": ["rollout.no_signal=redraw", "update.minibatches=2"],
    "ppo": ["algorithm=ppo", "score.normalize=true", "kl.target=0.5", "kl.horizon=50", "critic.warmup=2"],
    "ppo-separate": ["algorithm=ppo", "critic.separate=true", "critic.warmup=3"],
    "all-weights": ["lora=null"],
    "sft": ["algorithm=sft", "lora.dropout=0.3"],
}


@pytest.fixture(scope="module")
def processes():
    """Starts processes that have torch imported already.

    From a fork server of its own, since an earlier test may have started the shared one without torch.
    """
    server = forkserver.ForkServer()
    server.set_forkserver_preload(["warm_imports"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
        patch.setattr(forkserver, "connect_to_new_process", server.connect_to_new_process)
        yield multiprocessing.get_context("forkserver")


def start(processes, *arguments, **keys):
    process = processes.Process(target=redink.train, args=arguments, kwargs=keys)
    process.start()
    return process


def contents(run):
    """Every file that the end of a run depends on, as bytes."""
    last = max((run / "checkpoints").glob("step-*"))
    files = [*run.glob("e*/*"), last / "resume/tensors.safetensors", last / "resume/state.json"]
    files += [run / "summary.json", run / "alerts.jsonl"]
    return {str(path.relative_to(run)): path.read_bytes() for path in files}, untimed_metrics(run)


def stop_after(step):
    def callback(metrics):
        if metrics["step"] == step:
            os.kill(os.getpid(), signal.SIGINT)

    return callback


def steps_made(run):
    return (run / "metrics.jsonl").read_bytes().count(b"\n") if (run / "metrics.jsonl").exists() else -1


def wait_until(condition, process, patience=120, pause=0.005):
    deadline = time.monotonic() + patience
    while not condition() and process.is_alive() and time.monotonic() < deadline:
        time.sleep(pause)


def test_kill_9_at_twenty_random_moments(tiny_model, tmp_path, processes):
    """With the state of both algorithms in one run."""
    keys = recipe(
        tiny_model, tmp_path, steps=44, eval=held_out(tmp_path, 5), checkpoint={"every": 2, "keep": 2}
    )
    settings = [*STATEFUL["grpo"], *STATEFUL["ppo"], "update.epochs=1"]
    settings += ["optim.schedule=cosine", "optim.warmup=3", "rollout.max_tokens=4"]
    whole, broken, moving = tmp_path / "whole", tmp_path / "broken", tmp_path / "moving"
    start(processes, keys, settings, out=whole).join()

    def is_writing():
        return any((broken / "checkpoints").glob(".*partial"))

    moments, in_a_write = random.Random(0), 0
    for kill in range(20):
        call = {"resume": broken} if kill else {"recipe": keys, "overrides": settings, "out": broken}
        process = processes.Process(target=train_and_halt, args=(moving, 2 * kill + 4), kwargs=call)
        process.start()
        wait_until(moving.exists, process)
        if kill % 2:
            wait_until(is_writing, process, patience=2, pause=0.0005)
        time.sleep(moments.random() * (0.004 if kill % 2 else 0.05))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        moving.unlink()
        in_a_write += is_writing()
    start(processes, resume=broken).join()
    assert in_a_write and contents(broken) == contents(whole)


@pytest.mark.parametrize("kind", STATEFUL)
def test_ctrl_c_saves_and_resume_samples_nothing_twice(tiny_model, tmp_path, kind):
    graded = []
    rewards = {"toy": lambda task, answer: graded.append(answer) or hashed(task, answer)}
    data = write_tasks(tmp_path / "taught.jsonl", completion="hello")
    keys = recipe(tiny_model, tmp_path, steps=5, rewards=rewards, data=data)
    whole = redink.train(keys, STATEFUL[kind], out=tmp_path / "whole").path
    unbroken = graded.copy()
    graded.clear()

    with pytest.raises(KeyboardInterrupt):
        redink.train(keys, STATEFUL[kind], callback=stop_after(2))
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-000002"]
    assert contents(redink.train(resume=tmp_path / "run", rewards=rewards).path) == contents(whole)
    # But for one answer, on which the resumed run checks that the reward still works.
    assert not Counter(unbroken) - Counter(graded) and len(graded) <= len(unbroken) + 1


def test_a_signal_in_the_middle_of_a_step_drops_that_step(tiny_model, tmp_path):
    calls = iter(range(1000))

    def terminating(scores):
        if next(calls) == 5:
            os.kill(os.getpid(), signal.SIGTERM)
        return scores

    keys = recipe(tiny_model, tmp_path, steps=4, advantage={"use": terminating}, score={"normalize": True})
    with pytest.raises(SystemExit, match="143"):
        redink.train(keys)
    assert steps_made(tmp_path / "run") == 2
    resumed = redink.train(resume=tmp_path / "run", advantage={"use": terminating}).path
    assert contents(resumed) == contents(redink.train(keys, out=tmp_path / "whole").path)


def test_one_run_has_one_writer_and_sigterm_saves_it(tiny_model, tmp_path, processes):
    run = tmp_path / "run"
    process = start(processes, recipe(tiny_model, tmp_path, steps=10**6, checkpoint={"every": 10**6}))
    try:
        wait_until(lambda: steps_made(run) >= 2, process)
        with pytest.raises(InputError, match="Another process is training"):
            redink.train(resume=run)
    finally:
        process.terminate()
        process.join()
    assert process.exitcode == 143
    assert checkpoints.damage(run / f"checkpoints/step-{steps_made(run):06d}") is None


@pytest.mark.parametrize(
    "file", ["resume/tensors.safetensors", "adapter_model.safetensors", "resume/hashes.json"]
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(tiny_model, tmp_path, capsys, file):
    run = redink.train(recipe(tiny_model, tmp_path, steps=4, checkpoint={"every": 2})).path
    whole, damaged = contents(run), run / "checkpoints/step-000004" / file
    damaged.write_bytes(damaged.read_bytes()[:-9])
    assert contents(redink.train(resume=run).path) == whole
    said = capsys.readouterr().err
    assert "step-000004 is damaged" in said and "from step 2" in said


def test_the_last_checkpoints_and_the_best_are_kept(tiny_model, tmp_path):
    def best_at_two(completions, id, trainer_state):
        return [float(trainer_state.global_step == 1) if i[0] == "v" else n for n, i in enumerate(id)]

    keys = {
        "eval": held_out(tmp_path, 1),
        "checkpoint": {"every": 1, "keep": 2},
        "rewards": {"r": best_at_two},
    }
    result = redink.train(recipe(tiny_model, tmp_path, steps=6, **keys))
    assert sorted(path.name[-1] for path in (result.path / "checkpoints").iterdir()) == ["2", "5", "6"]
    assert result.summary["checkpoint"] == "checkpoints/step-000002"
    two = redink.train(recipe(tiny_model, tmp_path, steps=2, out=f"{tmp_path}/two", **keys))
    assert len({(run.path / "evaluations/test-000002.jsonl").read_text() for run in (result, two)}) == 1


def test_a_finished_run_is_extended_along_a_longer_schedule(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keys = recipe(tiny_model, tmp_path, optim={"lr": 0.004, "schedule": "linear"}, data="train.jsonl")
    run = redink.train(keys).path
    monkeypatch.chdir(tiny_model)
    assert redink.train(resume=run, steps=4).summary["checkpoint"] == "checkpoints/step-000004"
    assert [line["lr"] for line in lines(run / "metrics.jsonl")] == pytest.approx(
        [0.004, 0.002, 0.002, 0.001]
    )


def test_a_resume_that_cannot_be_exact_is_refused_and_changes_nothing(tiny_model, tmp_path):
    run = redink.train(recipe(tiny_model, tmp_path)).path
    before = contents(run)
    for override, message in [
        ("lora.rank=8", "'lora' cannot change"),
        ("steps=1", "already made 2 steps"),
        ("data.limit=3", "tasks are not those"),
    ]:
        with pytest.raises(InputError, match=message):
            redink.train(resume=run, overrides=[override])
    assert contents(run) == before
    (run / "run.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(InputError, match="Upgrade redink"):
        redink.train(resume=run)


@pytest.mark.parametrize("room", [100, 10_000, 40_000])
def test_a_write_that_fails_leaves_the_last_checkpoint_whole(tiny_model, tmp_path, capsys, room):
    keys = recipe(tiny_model, tmp_path, steps=3, checkpoint={"every": 1, "keep": 1})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with pytest.raises(RedinkError, match=r"Cannot write .* Free some disk space"):
            redink.train(
                keys, callback=lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
            )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    (checkpoint,) = (tmp_path / "run/checkpoints").iterdir()
    assert checkpoint.name == "step-000001" and checkpoints.damage(checkpoint) is None
    resumed = redink.train(resume=tmp_path / "run").path
    assert contents(resumed) == contents(redink.train(keys, out=tmp_path / "whole").path)


@pytest.mark.parametrize("change", ["rewards.toy=3", "rollout.max_tokens=4"])
def test_a_change_in_judging_is_not_reported_as_a_gain(tiny_model, tmp_path, change):
    run = redink.train(recipe(tiny_model, tmp_path, optim={"lr": 0}, eval=held_out(tmp_path))).path
    assert redink.train(overrides=["steps=4", change], resume=run).summary["gain"]["mean"] == 0
    assert (run / "earlier-1-evaluations/test-000002.jsonl").is_file()


def test_a_step_whose_validation_fails_is_saved_and_validated_on_resume(tiny_model, tmp_path):
    outage = [True]

    def judge(completions, id, trainer_state):
        is_down = outage and trainer_state.global_step == 1 and id[0].startswith("valid")
        return [1 / 0 if is_down else len(completion.encode()) for completion in completions]

    keys = recipe(tiny_model, tmp_path, steps=4, eval=held_out(tmp_path), rewards={"r": judge})
    with pytest.raises(RedinkError, match="could not be graded"):
        redink.train(keys)
    assert (tmp_path / "run/checkpoints/step-000002").is_dir()
    outage.clear()
    resumed = redink.train(resume=tmp_path / "run", rewards={"r": judge}).path
    assert contents(resumed) == contents(redink.train(keys, out=tmp_path / "whole").path)


def test_with_no_sound_checkpoint_nothing_is_erased(tiny_model, tmp_path):
    run = redink.train(recipe(tiny_model, tmp_path)).path
    shutil.rmtree(run / "checkpoints/step-000002/resume")
    with pytest.raises(InputError, match="no checkpoint to resume from"):
        redink.train(resume=run, steps=4)
    assert steps_made(run) == 2 and (run / "checkpoints/step-000002").is_dir()


def test_the_starting_model_is_kept_may_move_and_may_not_change(tiny_model, tmp_path):
    every_step = {"every": 1, "keep": 1}
    first = redink.train(recipe(tiny_model, tmp_path, checkpoint=every_step, out=f"{tmp_path}/first")).path
    second = redink.train(recipe(first, tmp_path)).path
    redink.train(resume=first, steps=5)
    redink.train(resume=second, steps=3)
    with pytest.raises(InputError, match="does not hold the weights"):
        redink.train(resume=second, steps=4, model=first)
    moved = shutil.move(first / "checkpoints/step-000002", tmp_path / "moved")
    assert steps_made(redink.train(resume=second, steps=4, model=moved).path) == 4


def test_a_runs_config_is_a_recipe_for_another_algorithm(tiny_model, tmp_path):
    run = redink.train(recipe(tiny_model, tmp_path, steps=1, optim={})).path
    other = redink.train(run / "config.yaml", algorithm="ppo", lora=None, out=tmp_path / "ppo").path
    (line,) = lines(other / "metrics.jsonl")
    assert line["loss/value"] > 0 and line["lr"] == 1e-6
