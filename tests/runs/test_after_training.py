"""The other tests read made-up runs. These hold the real trainer to the same format."""

import json
import re

import pytest
from commands import run_command
from synthetic_runs import write_lines
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import redink


def length(task, answer):
    return len(answer) / 10


@pytest.mark.parametrize(
    ("algorithm", "keys", "held_out"),
    [("ppo", {"rewards": {"length": length}}, "valid/reward"), ("sft", {"lora": None}, "valid/loss")],
)
def test_a_resumed_run_is_reported_tracked_and_exported(tiny_model, tmp_path, algorithm, keys, held_out):
    for name in ("train", "valid", "test"):
        rows = [{"id": f"{name}{n}", "prompt": f"{name} {n}", "completion": "yes"} for n in range(2)]
        write_lines(tmp_path / f"{name}.jsonl", rows)
    run = tmp_path / "run"
    recipe = {
        "model": tiny_model,
        "data": tmp_path / "train.jsonl",
        "algorithm": algorithm,
        "prompt": {"system": "Be brief.", "opening": "y"},
        "rollout": {"prompts": 2, "group": 2, "max_tokens": 8},
        "optim": {"lr": 0.01},
        "eval": {"data": tmp_path / "valid.jsonl", "test": tmp_path / "test.jsonl"},
        "trackers": "tensorboard",
    }
    redink.train(recipe, steps=2, out=run, **keys)
    redink.train(resume=run, steps=3, **keys)

    events = EventAccumulator(str(run / "tensorboard"), purge_orphaned_data=False).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == [1, 2, 3]
    page = (run / "report.html").read_text()
    data = json.loads(re.search(r'id="data">(.*?)</script>', page)[1])
    assert data["charts"][0]["key"] == held_out and "on 2 test tasks, before and after" in page

    run_command("export", run, tmp_path / "out")
    prompt = ["prompt.system=Be brief.", "prompt.opening='y'", "max_tokens=8"]
    answer = run_command("generate", run, "test 0", "--json")
    assert run_command("generate", tmp_path / "out", "test 0", *prompt, "--json") == answer
    if algorithm == "ppo":
        tested = [batch for batch in data["runs"][0]["batches"] if batch["kind"] == "test"][-1]
        assert tested["answers"][0]["response"] == json.loads(answer)["response"]
