"""Held-out success in a built-in domain: the base model, after a short SFT start, and after RL from there.

    .venv/bin/python benchmarks/learning.py robot --out runs/robot-0 [--seed 0] [--published CHECKOUT]
    .venv/bin/python benchmarks/learning.py rocq --out runs/rocq-0 [--seed 0] [--published MINIF2F]
    .venv/bin/python benchmarks/learning.py repro --out runs/repro-0 [--seed 0]
    .venv/bin/python benchmarks/learning.py codefix --out runs/codefix-0 [--seed 0] [--published QUIXBUGS]

Each stage's last checkpoint answers the held-out tasks once, greedily. Finished stages are kept, so the same
command goes on after an interruption. Choose settings with `--split valid`, never on the test split.
"""

import argparse
import time
from pathlib import Path

import redink

DOMAINS = {
    "robot": {
        "where": {"level": [1, 2]},
        "recipe": {},
        "sft": {"steps": 30, "rollout": {"prompts": 4}},
        "rl": {
            "steps": 30,
            "rollout": {"prompts": 8, "group": 6, "max_tokens": 96},
            "rewards": {"goal": {"partial": 0}, "feasible": None},
        },
        "eval": {"max_tokens": 96},
        "published": ("roboeval", {"max_tokens": 192}),
    },
    "rocq": {
        "where": {"level": [1, 2]},
        # No reasoning and no layout reward: on a CPU every token goes to the proof.
        "recipe": {
            "prompt": {
                "system": "You write short Coq proofs.",
                "opening": "<proof>\n",
                "stop": ["</proof>"],
                "demonstration": "<proof>\n{solution}</proof>",
            },
            "rewards": {"format": None},
            "gradient_checkpointing": False,
            "sandbox": {"timeout": 2},
        },
        "sft": {"steps": 20, "rollout": {"prompts": 8}},
        "rl": {"steps": 40, "rollout": {"prompts": 8, "group": 6, "max_tokens": 48}},
        "eval": {"max_tokens": 48, "sandbox": {"timeout": 2}, "baseline": False},
        "published": ("minif2f", {"max_tokens": 48, "sandbox": {"timeout": 2}, "baseline": False}),
    },
    "repro": {
        "where": {"difficulty": "easy"},
        "recipe": {"env": {"max_turns": 4}, "sandbox": {"timeout": 2}},
        "sft": {"steps": 12, "rollout": {"prompts": 6}},
        "rl": {"steps": 16, "rollout": {"prompts": 8, "group": 6, "max_tokens": 12, "no_signal": "skip"}},
        "eval": {"max_tokens": 12, "sandbox": {"timeout": 2}},
    },
    "codefix": {
        "where": {"difficulty": "easy"},
        # One patch an episode: a second doubles the cost, and this model mostly repeats its first.
        "recipe": {
            "prompt": {"system": "You fix Python programs.", "opening": "```python\n", "stop": ["```"]},
            "env": {"max_turns": 1, "options": {"max_steps": 1}},
            "sandbox": {"timeout": 1},
        },
        "sft": {"steps": 2, "rollout": {"prompts": 4}},
        "rl": {
            "steps": 16,
            # Any colder, and a whole group copies the fault.
            "rollout": {"prompts": 8, "group": 8, "max_tokens": 44, "temperature": 1.3, "no_signal": "skip"},
            "optim": {"lr": 3e-4},
        },
        "eval": {"max_tokens": 48, "sandbox": {"timeout": 1}},
        "published": ("quixbugs", {"max_tokens": 256}),
    },
}
STAGES = {
    "sft": {"algorithm": "sft", "optim": {"lr": 1e-3}},
    "rl": {"credit": "sequence", "optim": {"lr": 1e-4}, "kl": {"coef": 0.0}},
}


def train(args, stage, model):
    out, domain = args.out / stage, DOMAINS[args.domain]
    if not (out / "run.json").is_file():
        data = {"source": f"builtin:{args.domain}", "where": domain["where"]}
        recipe = {"extends": args.domain, "data": data, "eval": None, **domain["recipe"]}
        keys = STAGES[stage] | domain[stage]
        redink.train(recipe, getattr(args, stage), model=model, seed=args.seed, out=out, **keys)
    elif not (out / "summary.json").is_file():
        redink.train(resume=out)
    return out


def compare(benchmark, models, out, **keys):
    """A table of the three models, each with its gain over the one before."""
    base, sft, rl = models
    # Evaluated against a run, the base model is prompted as that run was.
    started = redink.evaluate(benchmark, run=sft, against=base, out=out / "sft", **keys)
    trained = redink.evaluate(
        benchmark, run=rl, against=out / "sft" / "samples.jsonl", out=out / "rl", **keys
    )
    print(f"\n| {benchmark} | tasks | pass@1 | gain in points (95% interval) |\n" + "|---" * 4 + "|")
    for name, result in (("base model", started["against"]), ("after SFT", started), ("after RL", trained)):
        score, gain = result["scores"]["pass@1"], result.get("gain", {}).get("pass@1")
        change = (
            "{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * gain[k] for k in ("mean", "low", "high")))
            if gain
            else ""
        )
        print(f"| {name} | {score['n']} | {score['value']:.1%} | {change} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("domain", choices=DOMAINS)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--split", choices=("valid", "test"), default="test")
    parser.add_argument("--published", metavar="PATH", help="also score the models on a public benchmark")
    for stage in STAGES:
        parser.add_argument(f"--{stage}", nargs="*", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    began, domain = time.monotonic(), DOMAINS[args.domain]
    if args.published and "published" not in domain:
        parser.error(f"{args.domain} has no published benchmark")

    sft = train(args, "sft", args.model)
    models = args.model, sft, train(args, "rl", sft)
    held_out = {"source": f"builtin:{args.domain}", "where": domain["where"], "split": args.split}
    compare(args.domain, models, args.out / args.split, data=held_out, **domain["eval"])
    print(f"\n{(time.monotonic() - began) / 60:.0f} minutes", flush=True)
    if args.published:
        name, keys = domain["published"]
        compare(name, models, args.out / name, data=args.published, **keys)


if __name__ == "__main__":
    main()
