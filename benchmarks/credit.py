"""Does dense credit learn from fewer rollouts? Held-out pass@1 against rollouts, for each way to give credit.

    .venv/bin/python benchmarks/credit.py rules   # candidates for the dense rule, on validation tasks
    .venv/bin/python benchmarks/credit.py modes   # the credit modes under GRPO and PPO, on test tasks

Each finished run is a line of results/credit.jsonl and is not made again; an unfinished one resumes from
runs/credit/. `--show` only prints and plots what is there. One GPU can serve several runs: `--jobs 12`.
"""

import argparse
import json
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import redink
from redink.runs.folder import RunFolder, read_lines

HERE = Path(__file__).resolve().parent
RESULTS = HERE / "results" / "credit.jsonl"
SEEDS = {"rules": (0, 1), "modes": (0, 1, 2)}
T_QUANTILE = 4.303  # for a 95% interval over three seeds

# List tasks of level 2: their references have about five lines, and the untrained model solves none.
TASKS = {"source": "builtin:python", "where": {"family": "lists", "level": 2}}
SETTINGS = {
    "steps": 40,
    "rollout": {"prompts": 8, "group": 8, "max_tokens": 96, "temperature": 0.8},
    "checkpoint": {"every": 10, "keep": 1},
    "sandbox": {"workers": 2},
}
EVERY = 10

DENSE = ["credit=dense", "credit.strength=0.1"]  # of the rules that read marks, the best on validation
STAGES = {
    "rules": {
        "sequence": ["credit=sequence"],
        "shift 0.1": ["credit=dense", "credit.strength=0.1"],
        "shift 0.5": ["credit=dense", "credit.strength=0.5"],
        "focus": [f"credit.use={HERE}/credit_rules.py:focus", "credit.strength=0.5"],
        "divergence": [f"credit.use={HERE}/credit_rules.py:divergence", "credit.strength=0.5"],
    },
    "modes": {
        "grpo sequence": ["credit=sequence"],
        "grpo dense": DENSE,
        "grpo broadcast": ["credit=broadcast"],
        "ppo sequence": ["algorithm=ppo", "credit=sequence"],
        "ppo dense": ["algorithm=ppo", *DENSE],
    },
}


def measure(stage, arm, seed):
    """A line of results, whose curve of (rollouts, pass@1) only watches: no checkpoint is chosen by it."""
    run = RunFolder(Path("runs", "credit", f"{stage}-{arm.replace(' ', '-')}-{seed}"))
    watched = TASKS | {"split": "valid" if stage == "rules" else "test"}
    if run.info_file.exists():
        redink.train(resume=run.path)
    else:
        evaluation = {"data": watched, "test": None, "every": EVERY}
        redink.train(
            "quickstart", STAGES[stage][arm], data=TASKS, eval=evaluation, seed=seed, out=run.path, **SETTINGS
        )
    metrics = run.metrics()
    curve = [(line["step"] * line["answers"], line["valid"]) for line in metrics if "valid" in line]
    return {"stage": stage, "arm": arm, "seed": seed, "curve": [(0, metrics[0]["valid_before"]), *curve]}


def finished(stage):
    curves = {arm: {} for arm in STAGES[stage]}
    for line in sorted(read_lines(RESULTS), key=lambda line: line["seed"]):
        if line["stage"] == stage:
            curves[line["arm"]][line["seed"]] = line["curve"]
    return curves


def show(stage):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    print(
        "| credit | seeds | at half the rollouts | at the end | each seed at the end |\n" + "|---" * 5 + "|"
    )
    for arm, by_seed in finished(stage).items():
        if not by_seed:
            continue
        points = list(zip(*by_seed.values(), strict=True))
        rollouts = [point[0][0] for point in points]
        rates = [[100 * rate for _, rate in point] for point in points]
        each = ", ".join(f"{rate:.0f}" for rate in rates[-1])
        print(f"| {arm} | {len(by_seed)} | {spread(rates[len(rates) // 2])} | {spread(rates[-1])} | {each} |")
        axes.plot(rollouts, [statistics.fmean(r) for r in rates], marker="o", label=arm)
        axes.fill_between(rollouts, [min(r) for r in rates], [max(r) for r in rates], alpha=0.12)
    axes.set(xlabel="rollouts", ylabel="pass@1, % (mean and range of seeds)")
    axes.legend()
    figure.savefig(RESULTS.with_name(f"credit-{stage}.png"), dpi=100)


def spread(rates):
    if len(rates) < 3:
        return f"{statistics.fmean(rates):.1f}"
    margin = T_QUANTILE * statistics.stdev(rates) / len(rates) ** 0.5
    return f"{statistics.fmean(rates):.1f} ± {margin:.1f}"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("stage", choices=STAGES)
    parser.add_argument("--show", action="store_true")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    args = parser.parse_args()
    RESULTS.parent.mkdir(exist_ok=True)
    done = finished(args.stage)
    # Seed by seed, so that the arms can be compared whenever this is stopped.
    missing = [
        (arm, seed) for seed in SEEDS[args.stage] for arm in done if seed not in done[arm] and not args.show
    ]
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for run in as_completed([pool.submit(measure, args.stage, arm, seed) for arm, seed in missing]):
            with RESULTS.open("a") as file:
                file.write(json.dumps(run.result()) + "\n")
    show(args.stage)


if __name__ == "__main__":
    main()
