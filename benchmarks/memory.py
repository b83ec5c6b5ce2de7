"""Resident memory and open files over 500 steps of a tiny model, with grading, validation and checkpoints.

.venv/bin/python benchmarks/memory.py [key=value ...]
"""

import sys
import tempfile
from pathlib import Path

import psutil

import redink

sys.path.append(str(Path(__file__).parents[1] / "tests"))


def main():
    from tiny import save_tiny_model

    process, rows = psutil.Process(), []

    def watch(metrics):
        if metrics["step"] % 50 == 0:
            rows.append((metrics["step"], process.memory_info().rss / 1e6, process.num_fds()))

    with tempfile.TemporaryDirectory() as folder:
        redink.train(
            "quickstart",
            ["eval.data.limit=4", "eval.test=null", *sys.argv[1:]],
            model=save_tiny_model(Path(folder, "model")),
            out=Path(folder, "run"),
            steps=500,
            rollout={"prompts": 2, "group": 4, "max_tokens": 8},
            rewards={"length": lambda task, answer: len(answer.encode()) / 100},
            kl={"coef": 0.04},
            callback=watch,
        )
    print("| step | MB | against step 50 | open files |\n|---|---|---|---|")
    for step, megabytes, files in rows:
        print(f"| {step} | {megabytes:.0f} | {megabytes / rows[0][1]:.3f} | {files} |")


if __name__ == "__main__":
    main()
