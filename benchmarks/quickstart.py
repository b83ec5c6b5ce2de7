"""The quickstart, or any recipe, over several seeds: the held-out result, the minutes, and any alerts.

.venv/bin/python benchmarks/quickstart.py [--recipe NAME] [--seeds 0 1 2] [key=value ...]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--recipe", default="quickstart")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--keep", type=Path, help="a folder to leave the runs in")
    args = parser.parse_args()

    print("| seed | tasks | before | after | gain (95% interval) | minutes | alerts |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for seed in args.seeds:
            run = (args.keep or Path(scratch)) / f"{args.recipe}-{seed}"
            command = [sys.executable, "-m", "redink", "train", args.recipe, f"seed={seed}", f"out={run}"]
            began = time.monotonic()
            subprocess.run([*command, *args.overrides], check=True, stdout=sys.stderr)
            minutes = (time.monotonic() - began) / 60
            summary = json.loads((run / "summary.json").read_text())
            gain, low, high = (100 * summary["gain"][key] for key in ("mean", "low", "high"))
            alerts = ", ".join(alert["monitor"] for alert in read_lines(run / "alerts.jsonl")) or "none"
            print(
                f"| {seed} | {summary['after']['n']} | {summary['before']['value']:.1%} "
                f"| {summary['after']['value']:.1%} | {gain:+.1f} ({low:+.1f} to {high:+.1f}) "
                f"| {minutes:.1f} | {alerts} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
