"""Success on held-out robot tasks: the base model, after a short SFT start, and after RL from that start.

.venv/bin/python benchmarks/robot_learning.py OUT [--seeds 0 1 2] [--roboeval CHECKOUT]
    [--both key=value ...] [--sft key=value ...] [--rl key=value ...]

Each model answers the test tasks once, greedily. No checkpoint is picked: the last one of each stage counts.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

from redink.evaluation.stats import paired_gain

BOTH = [
    "model=HuggingFaceTB/SmolLM2-135M-Instruct",
    "data={source: 'builtin:robot', where: {level: [1, 2]}}",
    "eval=null",
    "checkpoint.every=1000",
]
SFT = ["algorithm=sft", "steps=30", "rollout.prompts=4", "optim.lr=1e-3"]
RL = ["steps=25", "rollout.prompts=6", "rollout.group=8", "rollout.max_tokens=96", "kl.coef=0"]
TEST = ["data.where={level: [1, 2]}", "data.limit=160", "max_tokens=96"]


def redink(*arguments):
    """What the command printed, and its minutes."""
    began = time.monotonic()
    command = [sys.executable, "-m", "redink", *map(str, arguments)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return output, (time.monotonic() - began) / 60


def evaluate(benchmark, model, out, *keys):
    output, minutes = redink("eval", benchmark, "--model", model, "--json", f"out={out}", *keys)
    results = map(json.loads, (out / "results.jsonl").read_text().splitlines())
    passed = {row["task_id"]: float(row["passed"]) for row in results if row["status"] != "fault"}
    return json.loads(output)["scores"]["pass@1"], passed, minutes


def gain(before, after):
    shared = sorted(before.keys() & after.keys())
    interval = paired_gain([before[task] for task in shared], [after[task] for task in shared])
    return "{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * value for value in interval))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path, help="a new folder for the runs and evaluations")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--roboeval", metavar="CHECKOUT", help="also score each model on RoboEval")
    for name in ("both", "sft", "rl", "test"):
        parser.add_argument(f"--{name}", nargs="+", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    both = [*BOTH, *args.both]
    base = [key.removeprefix("model=") for key in both if key.startswith("model=")][-1]

    def row(name, model, previous=None, training=0.0):
        score, passed, minutes = evaluate("robot", model, args.out / f"test-{name}", *TEST, *args.test)
        roboeval = "-"
        if args.roboeval:
            out = args.out / f"roboeval-{name}"
            result = evaluate("roboeval", model, out, "--data", args.roboeval, "max_tokens=256")[0]
            roboeval = f"{result['value']:.1%}"
        print(
            f"| {name} | {score['n']} | {score['value']:.1%} | {gain(previous, passed) if previous else '-'} "
            f"| {training:.1f} + {minutes:.1f} | {roboeval} |",
            flush=True,
        )
        return passed

    print("| model | tasks | success | gain (95% interval) | minutes: training + test | RoboEval |")
    print("|---" * 6 + "|")
    untrained = row("base", base)
    for seed in args.seeds:
        sft, rl = args.out / f"sft-{seed}", args.out / f"rl-{seed}"
        _, minutes = redink("train", "robot", *both, *SFT, *args.sft, f"seed={seed}", f"out={sft}")
        started = row(sft.name, sft, untrained, minutes)
        _, minutes = redink(
            "train", "robot", *both, *RL, *args.rl, f"model={sft}", f"seed={seed}", f"out={rl}"
        )
        row(rl.name, rl, started, minutes)


if __name__ == "__main__":
    main()
