"""benchmarks/methods.py: its clock, its choices, and a whole comparison on a tiny model."""

import json
import runpy
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
from commands import read, write

from redink.learn.loop import Loop

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "methods.py"
methods = SimpleNamespace(**runpy.run_path(str(SCRIPT)))


def test_a_point_is_the_step_that_ends_nearest_its_time():
    assert methods.points_of([4, 4, 4], [10, 14, 15, 30], start=5) == {10: (1, 9), 14: (2, 13), 15: (2, 13)}


def test_the_time_to_a_score_lies_between_two_points():
    curve = [(0, 0.1), (10, 0.3), (20, 0.7), (30, 0.6)]
    assert [methods.time_to_reach(curve, score) for score in (0.1, 0.5, 0.8)] == [0, pytest.approx(15), None]


def test_the_search_keeps_the_best_of_each_axis_for_the_next():
    best, tried = methods.search({"lr": [1, 2, 3], "t": [1, 2]}, lambda s: s["t"] - abs(s["lr"] - 2))
    assert best == {"lr": 2, "t": 2}
    assert [tuple(setting.values()) for setting, _ in tried] == [(1, 1), (2, 1), (3, 1), (2, 2)]


def test_baselines_and_controls_go_on_with_the_leaders():
    scores = {"grpo": 1, "sft": 0, "hints": 2, "sft+restarts": 3, "sft+random-restarts": 4}
    assert methods.finalists(scores, 1) == ["grpo", "sft", "sft+restarts", "sft+random-restarts"]


def test_seeds_are_averaged_by_task_and_half_time_meets_the_final_of_grpo():
    slow, fast = [(5, [0, 0]), (10, [1, 0])], [(5, [1, 1]), (10, [1, 1])]
    rows = methods.compare({"grpo": [slow, slow], "new": [fast, slow]}, start=[0, 0])
    new = rows["new"]
    assert (new["seeds"], new["gains"]["grpo"].mean, new["half_time"].mean) == ([1, 0.5], 0.25, 0)
    assert [row["seconds_to_reach"] for row in rows.values()] == [10, 5]


@pytest.mark.parametrize("domain", ["word-problems", "rocq", "robot"])
def test_every_method_is_a_valid_recipe_of_its_own(domain):
    comparison = methods.Comparison(methods.parse([domain, "--out", "unused"]))
    chosen = methods.choose_methods(comparison)
    assert ("sft" in chosen) == (domain != "word-problems")
    recipes = [comparison.recipe("rl", comparison.overrides(m), model="m") for m in chosen if m != "sft"]
    assert len(set(map(repr, recipes))) == len(recipes)


def test_a_comparison_goes_on_after_an_interruption(tiny_model, tmp_path, monkeypatch):
    arguments = ["word-problems", "--out", str(tmp_path / "out"), "--model", str(tiny_model)]
    for use in ("data", "valid", "test"):
        rows = [{"question": f"{use}: {n} and 2?", "answer": n + 2} for n in range(2)]
        arguments += [f"--{use}", str(write(tmp_path / f"{use}.jsonl", *rows))]
    arguments += shlex.split(
        "--seconds 4 --points 2 --lr 0.01 --temperature 1 --seeds 0 --methods slow "
        "--define slow rollout.group=4 --set rollout.prompts=1 rollout.group=2 rollout.max_tokens=2"
    )
    steps, real_step = [], Loop._step

    def step(loop, number):
        steps.append(number)
        if len(steps) == 4:
            raise KeyboardInterrupt
        return real_step(loop, number) | {"time/step": 1 + loop.folder.path.name.startswith("slow")}

    monkeypatch.setattr(Loop, "_step", step)
    with pytest.raises(KeyboardInterrupt):
        methods.main([*arguments, "--screen-only"])
    methods.main([*arguments, "--screen-only"])
    assert not (tmp_path / "out" / "test").exists()
    methods.main(arguments)
    assert steps == [1, 2, 3, 4, 4, 1, 2]
    rows = json.loads((tmp_path / "out" / "results.json").read_text())["test"]["test"]
    assert [[clock for clock, _ in row["curve"]] for row in rows.values()] == [[0, 2, 4]] * 2
    [slow] = (tmp_path / "out" / "runs").glob("slow-*")
    assert len(read(slow / "episodes" / "step-000001.jsonl")) == 4
    with pytest.raises(SystemExit, match="another seconds"):
        methods.main([*arguments, "--seconds", "5"])
    with pytest.raises(SystemExit, match="share tasks"):
        methods.main([*arguments, "--test", str(tmp_path / "data.jsonl")])


def test_every_run_starts_from_one_warm_up_that_is_off_the_clock(tiny_model, tmp_path, monkeypatch):
    arguments = ["robot", "--out", str(tmp_path), "--model", str(tiny_model)]
    arguments += shlex.split(
        "--warm-up 1 --seconds 2 --points 2 --limit 1 --lr 0.01 --temperature 1 --seeds 0 --methods grpo "
        "--sft-share 0.5 --sft-lr 0.01 --set rollout.prompts=1 rollout.group=2 rollout.max_tokens=2"
    )
    starts, real_step = [], Loop._step

    def step(loop, number):
        if number == 1:
            starts.append(Path(loop._context.config.model))
        return real_step(loop, number) | {"time/step": 1}

    monkeypatch.setattr(Loop, "_step", step)
    methods.main(arguments)
    [warm] = (tmp_path / "runs" / "warm-up" / "checkpoints").glob("step-*")
    [taught] = (tmp_path / "runs").glob("sft-start-*/checkpoints/step-*")
    assert starts == [tiny_model, warm, warm, taught]
    rows = json.loads((tmp_path / "results.json").read_text())["test"]["robot"]
    assert [[clock for clock, _ in row["curve"]] for row in rows.values()] == [[0, 1, 2]] * 2
    scored = {path.name for path in (tmp_path / "test" / "robot").iterdir()}
    assert "warm-up" in scored and "start" not in scored
    with pytest.raises(SystemExit, match="another warm_up"):
        methods.main([*arguments, "--warm-up", "2"])


@pytest.mark.parametrize(("domain", "steps"), [("word-problems", "1"), ("rocq", "-1")])
def test_a_warm_up_that_cannot_run_is_refused(domain, steps, capsys):
    with pytest.raises(SystemExit):
        methods.parse([domain, "--out", "unused", "--warm-up", steps])
    assert "--warm-up must be" in capsys.readouterr().err
