"""Held-out built-in theorems proved by a small model: as it comes, after a short SFT start, and after RL.

    python benchmarks/rocq_learning.py --out runs/rocq-learning [--seed 0] [--minif2f FOLDER]

Every proof that counts is audited and replayed in a fresh compiler. Finished stages are kept, so the same
command goes on after an interruption. Choose settings with `--split valid`, never on the test split.
"""

import argparse
import json
import time
from pathlib import Path

import redink

THEOREMS = {"source": "builtin:rocq", "where": {"level": [1, 2]}}
MAX_TOKENS = 48
# No reasoning and no layout reward: on a CPU every token goes to the proof.
PROMPT = {
    "system": "You write short Coq proofs.",
    "opening": "<proof>\n",
    "stop": ["</proof>"],
    "demonstration": "<proof>\n{solution}</proof>",
}
SHARED = {
    "extends": "rocq",
    "data": THEOREMS,
    "prompt": PROMPT,
    "rewards": {"format": None},
    "gradient_checkpointing": False,
    "sandbox": {"timeout": 2},
    "eval": None,
}
SFT = {"algorithm": "sft", "steps": 20, "rollout": {"prompts": 8}, "optim": {"lr": 1e-3}}
RL = {
    "steps": 50,
    "rollout": {"prompts": 6, "group": 8, "max_tokens": MAX_TOKENS},
    "credit": {"strength": 0.2},
    "optim": {"lr": 2e-4},
    "kl": {"coef": 0.0},
}


def train(out, keys, overrides, **more):
    if (out / "summary.json").is_file():
        return
    if (out / "run.json").is_file():
        redink.train(resume=out)
    else:
        redink.train(SHARED | keys, overrides, out=out, **more)


def describe(name, result):
    score = result["scores"]["pass@1"]
    return f"{name:<18}{score['value']:6.1%}  ({score['low']:.1%} to {score['high']:.1%}, n = {score['n']})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--split", choices=("valid", "test"), default="test")
    parser.add_argument("--limit", type=int, help="evaluate on only this many theorems")
    parser.add_argument("--minif2f", metavar="FOLDER", help="also evaluate the last model on miniF2F")
    parser.add_argument("--sft", nargs="*", default=[], metavar="KEY=VALUE")
    parser.add_argument("--rl", nargs="*", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    began, out = time.monotonic(), options.out

    train(out / "sft", SFT, options.sft, model=options.model, seed=options.seed)
    train(out / "rl", RL, options.rl, model=out / "sft", seed=options.seed)

    data = THEOREMS | {"split": options.split, "limit": options.limit}
    keys = {"data": data, "max_tokens": MAX_TOKENS, "sandbox": SHARED["sandbox"], "prompt": PROMPT}
    rl = redink.evaluate("rocq", run=out / "rl", against=out / "sft", out=out / options.split, **keys)
    base = redink.evaluate(
        "rocq", model=options.model, out=out / f"{options.split}-base", baseline=False, **keys
    )
    results = {"base": base, "rl": rl, "minutes": (time.monotonic() - began) / 60}

    print(
        describe("base model", base), describe("after SFT", rl["against"]), describe("after RL", rl), sep="\n"
    )
    print(describe("automatic tactics", {"scores": {"pass@1": rl["baseline"]}}))
    mean, low, high = (100 * rl["gain"]["pass@1"][key] for key in ("mean", "low", "high"))
    print(f"RL over SFT: {mean:+.1f} points ({low:+.1f} to {high:+.1f}), in {results['minutes']:.0f} minutes")
    if options.minif2f:
        results["minif2f"] = hard = redink.evaluate(
            "minif2f",
            run=out / "rl",
            data=options.minif2f,
            max_tokens=MAX_TOKENS,
            baseline=False,
            out=out / "minif2f",
        )
        print(describe("miniF2F after RL", hard))
    (out / f"{options.split}.json").write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
