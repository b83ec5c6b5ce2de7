"""Ways of learning, compared with plain GRPO at equal time in training steps.

    .venv/bin/python benchmarks/methods.py word-problems --out runs/methods-words --seconds 400
    .venv/bin/python benchmarks/methods.py rocq --out runs/methods-rocq --methods sft sft+restarts hints
    ... --define wide rollout.group=16 rollout.prompts=6 --methods wide wide+curriculum

1. Screening, with the first seed. Every method gets the same search: the learning rate, and then the
   temperature. Those that start with SFT also search its share of the time, and its learning rate.
   A setting counts by its mean validation score at the points from half time on.
2. The baselines and the leaders are trained with every seed. Restarts take along random restarts.
3. Only these answer the test tasks, greedily, at each point in time.

The base model passes no Rocq or robot task, so there every run starts from the same few steps of SFT, which
are off the clock. The clock counts all later steps, and nothing else, so leave the processor to it.
Finished work is kept: the same command goes on after an interruption, and one with more methods, seeds or
settings adds only those.
"""

import argparse
import hashlib
import json
import runpy
import shutil
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import redink
from redink.core.intervals import paired_gain
from redink.core.run_folder import RunFolder, read_lines, step_name
from redink.data.loading import load_tasks
from redink.data.overlap import all_fingerprints
from redink.learn.loop import Controller
from redink.recipes import load_recipe, merge

LEARNING = runpy.run_path(str(Path(__file__).with_name("learning.py")))

# Join them with +. `sft` is a stage before the others.
METHODS = {
    "grpo": [],
    "sft": [],
    "curriculum": ["curriculum=true"],
    "probe": ["rollout.probe=4", "rollout.redraws=1"],
    "entropy-floor": ["rollout.min_entropy=0.2"],
    "maxrl": ["advantage.estimator=maxrl"],
    "restarts": ["restarts=true"],
    "random-restarts": ["restarts.at=random"],
    "hints": ["hints=true"],
    "distill": ["algorithm=distill", "teacher.model={teacher}", "teacher.weight=0.1"],
    "self-distill": ["algorithm=distill", "teacher.model=self", "teacher.weight=0.1"],
}
BASELINES = ("grpo", "sft")
WARM_UP_SEED = 1000  # no run's, which would begin with the very tasks that the warm-up taught
# The command's own, which no override may set.
RESERVED = ("optim.lr", "optim.schedule", "rollout.temperature", "steps", "epochs", "seed", "out", "model")


def describe_domain(args):
    """The recipe, each stage's keys, the benchmark with its keys, and the held-out sets by name."""
    if args.domain == "word-problems":
        keys = {"rewards": {"math": {"expression": True}}, "max_tokens": 48}
        domain = {"recipe": {"extends": args.domain}, "rl": {}, "benchmark": "math", "eval": keys}
        domain["valid"] = {"mawps": {"source": "builtin:mawps", "split": "valid"}}
        domain["test"] = {name: {"source": f"builtin:{name}", "split": "test"} for name in ("mawps", "svamp")}
    else:
        own = LEARNING["DOMAINS"][args.domain]
        data = {"source": f"builtin:{args.domain}", "where": own["where"]}
        domain = {stage: merge(keys, own[stage]) for stage, keys in LEARNING["STAGES"].items()}
        domain["rl"] = merge(domain["rl"], {"kl": {"measure": False}})  # or it would cost a pass a step
        domain |= {"recipe": {"extends": args.domain, "data": data, **own["recipe"]}, "eval": own["eval"]}
        domain |= {use: {args.domain: data | {"split": use}} for use in ("valid", "test")}
        domain["benchmark"] = args.domain
    if args.data:
        domain["recipe"]["data"] = args.data
        for use in ("valid", "test"):
            domain[use] = {Path(file).stem: {"source": file, "split": "all"} for file in getattr(args, use)}
    return domain


def points_of(durations, marks, start=0.0):
    """For each mark in time that the steps have reached, the step that ends nearest it, and when that is."""
    points, clock = {}, start
    for step, seconds in enumerate(durations, 1):
        clock += seconds
        points |= {
            mark: (step, clock) for mark in marks if mark not in points and clock + seconds / 2 >= mark
        }
    return points


def points_in(run, marks, start):
    return points_of([line["time/step"] for line in run.metrics()], marks, start)


class Clock(Controller):
    """Saves at each mark, and stops at the last. It reads the time from the run, so a resume loses none."""

    def __init__(self, marks, start):
        self.marks, self.start = marks, start

    def begin(self, loop):
        self.loop = loop
        self({"step": len(loop.folder.metrics())})

    def __call__(self, metrics):
        points = points_in(self.loop.folder, self.marks, self.start)
        if any(step == metrics["step"] for step, _ in points.values()):
            self.loop.save()
        if len(points) == len(self.marks):
            self.loop.stop()


class Comparison:
    def __init__(self, args):
        self.args, self.domain = args, describe_domain(args)
        self.marks = [args.seconds * (n + 1) / args.points for n in range(args.points)]
        self.methods = METHODS | {name: keys for name, *keys in args.define}

    def overrides(self, method):
        keys = [key for part in method.split("+") for key in self.methods[part]]
        return [*self.args.set, *(key.replace("{teacher}", self.args.teacher) for key in keys)]

    def recipe(self, stage, overrides, **keys):
        endless = {"steps": 10**6, "eval": None, "checkpoint": {"every": 10**6, "keep": None}}
        return load_recipe(
            merge(merge(self.domain["recipe"], self.domain[stage]), endless), overrides, **keys
        )

    def start_or_resume(self, run, stage, overrides, callback=None, **keys):
        if run.config_file.is_file():
            redink.train(resume=run.path, callback=callback)
        else:
            redink.train(self.recipe(stage, overrides, out=str(run.path), **keys), callback=callback)

    def train(self, name, stage, overrides, *, model, seed, marks, start=0.0):
        """By mark, the checkpoint and its time."""
        digest = hashlib.sha256(json.dumps([overrides, Path(model).parts[-3:], marks]).encode()).hexdigest()
        run = RunFolder(self.args.out / "runs" / f"{name}-seed{seed}-{digest[:8]}")
        if not run.summary():
            print(f"Training {run.path.name}", flush=True)
            self.start_or_resume(run, stage, overrides, Clock(marks, start), model=str(model), seed=seed)
            for checkpoint in run.saved_checkpoints():  # three quarters of the disk, and needed no more
                shutil.rmtree(checkpoint / "resume")
        points = points_in(run, marks, start).items()
        return {mark: (run.checkpoints / step_name(step), clock) for mark, (step, clock) in points}

    @cached_property
    def warmed_up(self):
        """The checkpoint that every run starts from. None if they start from the model itself."""
        if not (steps := self.args.warm_up):
            return None
        run = RunFolder(self.args.out / "runs" / "warm-up")
        if not run.summary():
            self.start_or_resume(run, "sft", [], model=self.args.model, steps=steps, seed=WARM_UP_SEED)
        return run.checkpoints / step_name(steps)

    def trial(self, method, setting, seed):
        """The checkpoint at each mark, with its time."""
        points, model, start = {}, self.warmed_up or self.args.model, 0.0
        if "sft_share" in setting:
            end = setting["sft_share"] * self.args.seconds
            marks = [*(mark for mark in self.marks if mark < end), end]
            keys = [*self.args.sft_set, f"optim.lr={setting['sft_lr']}"]
            points = self.train("sft-start", "sft", keys, model=model, seed=seed, marks=marks)
            model, start = points[end]
        if marks := [mark for mark in self.marks if mark not in points]:
            tuned = [f"optim.lr={setting['lr']}", f"rollout.temperature={setting['temperature']}"]
            keys = [*self.overrides(method), *tuned]
            points |= self.train(method, "rl", keys, model=model, seed=seed, marks=marks, start=start)
        return [points[mark] for mark in self.marks]

    def passes(self, checkpoint, use, name):
        """For each task, 1 if it is passed. With no checkpoint, by the model itself."""
        label = f"{checkpoint.parents[1].name}/{checkpoint.name}" if checkpoint else "start"
        out = self.args.out / use / name / label
        if not (out / "summary.json").is_file():
            recipe = self.recipe("rl", self.args.set, model=self.args.model)
            base = {"model": self.args.model, "prompt": recipe.prompt.model_dump()}
            keys = (
                self.domain["eval"] | {"dtype": recipe.dtype} | ({"run": checkpoint} if checkpoint else base)
            )
            data = self.domain[use][name] | ({"limit": self.args.limit} if self.args.limit else {})
            redink.evaluate(self.domain["benchmark"], data=data, out=out, **keys)
        results = sorted(read_lines(out / "results.jsonl"), key=lambda result: str(result["task_id"]))
        return [float(bool(result["passed"])) for result in results]

    def validate(self, method, setting):
        late = self.trial(method, setting, self.args.seeds[0])[self.args.points // 2 - 1 :]
        sets = self.domain["valid"]
        return fmean(
            p for checkpoint, _ in late for name in sets for p in self.passes(checkpoint, "valid", name)
        )

    def axes(self, method):
        names = ("sft_share", "sft_lr") * ("sft" in method.split("+")) + ("lr", "temperature")
        return {name: getattr(self.args, name) for name in names}

    def curves(self, method, setting, name):
        """By seed and then by point, the time and each test task's result."""
        trials = (self.trial(method, setting, seed) for seed in self.args.seeds)
        return [[(clock, self.passes(at, "test", name)) for at, clock in trial] for trial in trials]


def search(axes, score):
    """One axis after another, from the first value of each. The best setting, and every one's score."""
    best, tried = {name: values[0] for name, values in axes.items()}, []
    for name, values in axes.items():
        for setting in [best | {name: value} for value in values]:
            if all(setting != earlier for earlier, _ in tried):
                tried.append((setting, score(setting)))
        best, _ = max(tried, key=lambda trial: trial[1])
    return best, tried


def control_of(method):
    return "+".join("random-restarts" if part == "restarts" else part for part in method.split("+"))


def finalists(scores, leaders):
    others = [m for m in scores if m not in BASELINES and "random-restarts" not in m.split("+")]
    best = sorted(others, key=lambda method: -scores[method])[:leaders]
    return list(dict.fromkeys([*(m for m in BASELINES if m in scores), *best, *map(control_of, best)]))


def time_to_reach(curve, target):
    """From (seconds, score) pairs, with straight lines between them. None if it never does."""
    if curve[0][1] >= target:
        return curve[0][0]
    for (began, low), (ended, high) in pairwise(curve):
        if high >= target:
            return began + (ended - began) * (target - low) / (high - low)
    return None


def compare(curves, start):
    """Each method's figures on one test set. A task counts once, by its mean over the seeds."""

    def at(method, point):
        return [fmean(task) for task in zip(*(seed[point][1] for seed in curves[method]), strict=True)]

    final, rows = at("grpo", -1), {}
    for method, seeds in curves.items():
        points = range(len(seeds[0]))
        curve = [
            (0.0, fmean(start)),
            *((fmean(s[n][0] for s in seeds), fmean(at(method, n))) for n in points),
        ]
        rivals = [other for other in (*BASELINES, control_of(method)) if other in curves and other != method]
        rows[method] = {
            "curve": curve,
            "seeds": [fmean(seed[-1][1]) for seed in seeds],
            "gains": {other: paired_gain(at(other, -1), at(method, -1)) for other in rivals},
            "half_time": paired_gain(final, at(method, len(points) // 2 - 1)),
            "seconds_to_reach": time_to_reach(curve, fmean(final)),
        }
    return rows


def table(*rows):
    lines = ["| " + " | ".join(row) + " |" for row in rows]
    print("", lines[0], "|---" * len(rows[0]) + "|", *lines[1:], sep="\n", flush=True)


def show_screening(screened):
    def row(method, own):
        best = ", ".join(f"{name} {value:g}" for name, value in own["setting"].items())
        scores = " ".join(f"{100 * score:.1f}" for _, score in own["tried"])
        return method, f"{own['score']:.1%}", best, scores, ", ".join(own["at_edge"])

    header = "method", "validation", "best setting", "every setting's score", "best at its range's edge"
    table(header, *(row(*item) for item in screened.items()))


def show_test(name, rows, tasks):
    def points(gain):
        return "{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * value for value in gain))

    def row(method, own):
        return (
            method,
            ", ".join(f"{score:.1%} at {clock:.0f} s" for clock, score in own["curve"]),
            " ".join(f"{score:.1%}" for score in own["seeds"]),
            "; ".join(f"{points(gain)} over {other}" for other, gain in own["gains"].items()),
            points(own["half_time"]),
            "never" if own["seconds_to_reach"] is None else f"{own['seconds_to_reach']:.0f} s",
        )

    header = f"{name}, {tasks} tasks", "pass@1", "final, by seed", "final gain in points (95% interval)"
    header += "half time against GRPO's final", "first reaches GRPO's final"
    table(header, *(row(*item) for item in rows.items()))


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("domain", choices=("word-problems", "rocq", "robot"))
    add("--out", type=Path, required=True)
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    add("--seconds", type=float, default=300, help="in steps, for each run")
    add("--warm-up", type=int, metavar="STEPS", help="of SFT, before every run; default: learning.py's")
    add("--points", type=int, choices=range(2, 21, 2), default=4, metavar="EVEN", help="in time, to score at")
    add("--methods", nargs="+", help=f"beside the baselines; default: all of {', '.join(METHODS)}")
    add("--define", nargs="+", action="append", default=[], metavar=("NAME", "KEY=VALUE"), help="a method")
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for every method's RL")
    add("--sft-set", nargs="+", default=[], metavar="KEY=VALUE")
    add("--lr", type=float, nargs="+", default=[3e-4, 1e-4, 1e-3], help="a search starts at each first value")
    add("--temperature", type=float, nargs="+", default=[1.0, 0.8, 1.3])
    add("--sft-share", type=float, nargs="+", default=[0.5, 0.2, 0.8])
    add("--sft-lr", type=float, nargs="+", default=[1e-3, 3e-4, 3e-3])
    add("--seeds", type=int, nargs="+", default=[0, 1, 2])
    add("--leaders", type=int, default=2)
    add("--screen-only", action="store_true", help="stop before any test task is answered")
    add("--data", metavar="FILE", help="training tasks in place of the built-in ones")
    add("--valid", nargs="+", default=[], metavar="FILE")
    add("--test", nargs="+", default=[], metavar="FILE")
    add("--limit", type=int, help="of the tasks of each held-out set, for a trial")
    args = parser.parse_args(arguments)
    if len({bool(args.data), bool(args.valid), bool(args.test)}) > 1:
        parser.error("give all of --data, --valid and --test, or none")
    usual = LEARNING["DOMAINS"].get(args.domain, {}).get("sft", {}).get("steps", 0)
    if args.warm_up is None:
        args.warm_up = usual
    if args.warm_up < 0 or (args.warm_up and not usual):
        parser.error("--warm-up must be 0 or more, and 0 where there are no references")
    if args.seconds <= 0 or not all(0 < share <= 1 for share in args.sft_share):
        parser.error("--seconds must be above 0, and --sft-share above 0 and at most 1")
    for key in (*args.set, *args.sft_set, *(key for _, *keys in args.define for key in keys)):
        if key.partition("=")[0] in RESERVED:
            parser.error(f"{key} is for this command to set")
    if redefined := set(BASELINES) & {name for name, *_ in args.define}:
        parser.error(f"{min(redefined)} is a baseline; give your method another name")
    return args


def choose_methods(comparison):
    """Each is checked here, so that a bad key does not show only after hours."""
    args, has_references = comparison.args, "sft" in comparison.domain
    asked = args.methods or [method for method in comparison.methods if method != "sft"]
    methods = list(dict.fromkeys(["grpo", *["sft"] * has_references, *asked, *map(control_of, asked)]))
    for method in methods:
        if unknown := set(method.split("+")) - comparison.methods.keys():
            raise SystemExit(f"There is no method '{min(unknown)}'. Name it with --define.")
        if "sft" in method.split("+") and not has_references:
            raise SystemExit(f"{args.domain} has no references for SFT.")
        comparison.recipe("rl", comparison.overrides(method), model=args.model)
    return methods


def check_inputs(args):
    if args.data:
        sets = [[args.data], args.valid, args.test]
        seen = [all_fingerprints(task for file in files for task in load_tasks(file)) for files in sets]
        if len(set().union(*seen)) < sum(map(len, seen)):
            raise SystemExit("--data, --valid and --test share tasks. Keep each task in one of them.")
    names = ("domain", "model", "warm_up", "seconds", "points", "set", "data", "valid", "test", "limit")
    fixed, file = {name: getattr(args, name) for name in names}, args.out / "settings.json"
    if not file.is_file():
        args.out.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(fixed, indent=1))
    if changed := [name for name, value in json.loads(file.read_text()).items() if fixed[name] != value]:
        raise SystemExit(f"{args.out} was begun with another {changed[0]}. Name another --out.")


def main(arguments=None):
    args = parse(arguments)
    comparison = Comparison(args)
    methods = choose_methods(comparison)
    check_inputs(args)

    screened = {}
    for method in methods:
        axes = comparison.axes(method)
        best, tried = search(axes, lambda setting, method=method: comparison.validate(method, setting))
        edges = [name for name, own in axes.items() if own[1:] and best[name] in (min(own), max(own))]
        screened[method] = {
            "setting": best,
            "score": max(s for _, s in tried),
            "tried": tried,
            "at_edge": edges,
        }
        show_screening(screened)

    tested = {}
    chosen = finalists({method: own["score"] for method, own in screened.items()}, args.leaders)
    for name in () if args.screen_only else comparison.domain["test"]:
        curves = {method: comparison.curves(method, screened[method]["setting"], name) for method in chosen}
        tested[name] = compare(curves, start := comparison.passes(comparison.warmed_up, "test", name))
        show_test(name, tested[name], len(start))
    (args.out / "results.json").write_text(json.dumps({"screening": screened, "test": tested}, indent=1))


if __name__ == "__main__":
    main()
