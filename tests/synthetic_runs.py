"""Run folders in the documented format, made up without a model."""

import json
import math
import random
import re

import yaml

PROGRAM = "```python\ndef solve(nums):\n    evens = [n for n in nums if n % 2 == 0]\n    return sum({})\n```"


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def make_episode(*, task="sum-evens", step=1, sample=0, passed=False, response=None, **fields):
    """An answer with a token a word. A failed one has a mark on the last token of its misspelt name."""
    response = response or PROGRAM.format("evens" if passed else "even")
    spans = [list(match.span()) for match in re.finditer(r" ?\w+|\s+|.", response)][5:]
    start = response.find("(even)") + 1
    marks = []
    if start:
        message = "NameError: name 'even' is not defined"
        marks = [{"start": start, "end": start + 4, "value": -1.0, "source": "tests", "message": message}]
    blame = [float(bool(marks) and span[0] == start) for span in spans]
    return {
        "task_id": task,
        "step": step,
        "sample": sample,
        "prompt": f"Write solve(nums) for the task {task}.",
        "response": response,
        "stop": "stop_text",
        "truncated": False,
        "score": float(passed),
        "passed": passed,
        "status": "passed" if passed else "error",
        "message": "" if passed else "test 1 raised NameError",
        "rewards": {"tests": float(passed)},
        "marks": marks,
        "tokens": list(range(len(spans))),
        "spans": spans,
        "advantages": [(1 if passed else -0.5) - b + sum(blame) / len(spans) for b in blame],
    } | fields


def make_metrics(step, steps, noise):
    skill = 0.25 + 0.65 * (1 - math.exp(-3 * step / steps))
    line = {"step": step, "reward": skill + noise.gauss(0, 0.05), "pass_rate": skill, "reward/tests": skill}
    line |= {"reward/lint": 0.9 + noise.gauss(0, 0.02), "kl": 0.1 * step / steps, "entropy": 1 - skill}
    line |= {"length": 40 + noise.gauss(0, 3), "truncated": 0.0, "no_signal": skill / 2, "lr": 3e-4}
    line |= {key: noise.gauss(0, 0.01) for key in ("loss", "loss/policy", "loss/kl")}
    line |= {key: noise.random() for key in ("grad_norm", "reward_std", "stuck", "clip_fraction")}
    line |= {"time/step": 10.0, "time/sample": 5.0, "time/grade": 1.0, "time/update": 3.0}
    if step == 1:
        line["valid_before"] = 0.25
    if step % 5 == 0:
        line["valid"] = skill
    return line


def make_run(path, *, steps=10, seed=0, finished=True, answers=4, **config):
    """`answers` is the number a step, in groups of four. `config` adds to the recipe."""
    path.mkdir(parents=True)
    recipe = {"model": "some/model", "data": "tasks.jsonl", "algorithm": "grpo", "steps": steps or 10}
    recipe |= {"seed": seed, "out": str(path)} | config
    (path / "config.yaml").write_text(yaml.safe_dump(recipe))
    (path / "run.json").write_text(json.dumps({"format": 1, "packages": {"redink": "0.1.0"}}))
    noise = random.Random(seed)
    if steps:
        write_lines(path / "metrics.jsonl", [make_metrics(n, steps, noise) for n in range(1, steps + 1)])
    for step in range(1, steps + 1 if answers else 0):
        write_lines(
            path / "episodes" / f"step-{step:06d}.jsonl",
            [
                make_episode(task=f"task-{(step + n // 4) % 5}", step=step, sample=n % 4, passed=n % 2 == 0)
                for n in range(answers)
            ],
        )
    if steps and answers:
        write_lines(path / "evaluations/valid-000000.jsonl", [make_episode(task="held-out", advantages=None)])
    if finished and steps:
        gain = 0.5 + seed / 10
        summary = {
            "metric": "pass@1",
            "before": {"value": 0.25, "n": 64},
            "after": {"value": 0.25 + gain, "n": 64},
            "gain": {"mean": gain, "low": gain - 0.12, "high": gain + 0.1},
            "checkpoint": f"checkpoints/step-{steps:06d}",
        }
        (path / "summary.json").write_text(json.dumps(summary))
    return path
