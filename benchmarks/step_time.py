"""Seconds per GRPO step and peak memory: redink and TRL in turn, each in a fresh process.

    make bench-setup
    .venv/bin/python benchmarks/step_time.py --data mbpp.jsonl [--workload NAME] [CONTENDER ...]

A step is the same for all: SmolLM2-135M-Instruct, 4 prompts x 8 samples at temperature 1, LoRA 16 on all
linear layers, KL to the reference, one update. The workloads:

    mbpp    MBPP's prompts and at most 192 tokens. The reward is a hash, so that every group has a signal
    short   sums, answered in up to 64 tokens and rewarded if right
    long    600 tokens of MBPP's tasks, others for each prompt, and at most 24 tokens; a hash again
"""

import argparse
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, GROUP, KL, LR = 4, 8, 0.04, 1e-5

# What redink asks of glibc at start-up (redink/model/allocator.py), as environment variables.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}

CONTENDERS = {
    "redink": {"trainer": "redink", "dtype": "auto"},
    "redink-bfloat16": {"trainer": "redink", "dtype": "bfloat16"},
    "trl": {"trainer": "trl", "dtype": "float32", "micro_batch": 2},
    "trl-bfloat16": {"trainer": "trl", "dtype": "bfloat16", "micro_batch": 2},
}
# Add the bfloat16 pair on a CPU that has native bfloat16. On others it is several times slower.
DEFAULT = ["redink", "trl", "trl,allocator=true"]


def mbpp_prompts(rows, count):
    return [f"{row['text']}\nYour code should pass this test:\n{row['test_list'][0]}" for row in rows[:count]]


def sum_prompts(rows, count):
    return [f"What is {11 + 3 * n} + {7 + 2 * n}?" for n in range(count)]


def long_prompts(rows, count):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    texts = (
        "\n\n".join(f"{row['text']}\n{row['code']}" for row in rows[n::count][:20]) for n in range(count)
    )
    # The question and the chat template bring it to about 600.
    return [
        tokenizer.decode(tokenizer.encode(text)[:560]) + "\n\nWhat do these have in common?" for text in texts
    ]


def hashed(completions, **_):
    return [zlib.crc32(completion[0]["content"].encode()) / 2**32 for completion in completions]


def right_sum(prompts, completions, **_):
    asked, said = (
        [re.findall(r"\d+", chat[0]["content"]) for chat in side] for side in (prompts, completions)
    )
    return [float(own[-1:] == [str(sum(map(int, terms)))]) for terms, own in zip(asked, said, strict=True)]


WORKLOADS = {
    "mbpp": {"prompts": mbpp_prompts, "max_tokens": 192, "reward": hashed},
    "short": {"prompts": sum_prompts, "max_tokens": 64, "reward": right_sum},
    "long": {"prompts": long_prompts, "max_tokens": 24, "reward": hashed},
}


def run_redink(settings, rows, steps, folder):
    import redink

    (folder / "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    redink.train(
        model=MODEL,
        data=folder / "tasks.jsonl",
        out=folder / "run",
        steps=steps,
        device="cpu",
        dtype=settings["dtype"],
        rewards={"reward": settings["reward"]},
        rollout={"prompts": PROMPTS, "group": GROUP, "max_tokens": settings["max_tokens"]},
        lora={"rank": 16, "alpha": 32},
        optim={"lr": LR},
        kl={"coef": KL},
    )
    metrics = [json.loads(line) for line in (folder / "run" / "metrics.jsonl").read_text().splitlines()]
    return [line["time/step"] for line in metrics], [line["length"] for line in metrics]


def run_trl(settings, rows, steps, folder):
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    seconds = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.began = time.perf_counter()

        def on_step_end(self, *_, **__):
            seconds.append(time.perf_counter() - self.began)

    trainer = GRPOTrainer(
        model=MODEL,
        reward_funcs=settings["reward"],
        train_dataset=Dataset.from_list(rows),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[Clock()],
        args=GRPOConfig(
            output_dir=str(folder),
            use_cpu=True,
            model_init_kwargs={"dtype": settings["dtype"]},
            bf16=settings.get("autocast", False),
            gradient_checkpointing=False,
            per_device_train_batch_size=settings["micro_batch"],
            gradient_accumulation_steps=PROMPTS * GROUP // settings["micro_batch"],
            num_generations=GROUP,
            max_completion_length=settings["max_tokens"],
            temperature=1.0,
            beta=KL,
            learning_rate=LR,
            max_steps=steps,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        ),
    )
    trainer.train()
    key = "completions/mean_length"
    return seconds, [line[key] for line in trainer.state.log_history if key in line]


def measure(settings, data, steps, result):
    run = run_redink if settings["trainer"] == "redink" else run_trl
    train = [row for row in map(json.loads, data.read_text().splitlines()) if row["task_id"] > 600]
    rows = [{"prompt": [{"role": "user", "content": t}]} for t in settings["prompts"](train, PROMPTS * steps)]
    with tempfile.TemporaryDirectory() as folder:
        seconds, lengths = run(settings, rows, steps, Path(folder))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    result.write_text(json.dumps({"seconds": seconds, "lengths": lengths, "peak_gb": peak / 1e9}))


def parse_contender(text):
    """`trl,micro_batch=4,allocator=true` is that contender with two settings changed."""
    name, *changes = text.split(",")
    if name not in CONTENDERS:
        raise SystemExit(f"Unknown contender {name}. Choose from: {', '.join(CONTENDERS)}")
    return CONTENDERS[name] | {key: json.loads(value) for key, value in (c.split("=") for c in changes)}


def in_fresh_process(contender, workload, data, steps):
    environment = os.environ | (ALLOCATOR if parse_contender(contender).get("allocator") else {})
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "result.json"
        command = [
            sys.executable,
            __file__,
            contender,
            f"--workload={workload}",
            f"--data={data}",
            f"--steps={steps}",
            f"--result={result}",
        ]
        child = subprocess.run(command, env=environment, capture_output=True, text=True)
        if child.returncode:
            raise SystemExit(f"{contender} failed:\n{child.stderr[-3000:]}")
        return json.loads(result.read_text())


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("contenders", nargs="*", default=DEFAULT, help=parse_contender.__doc__)
    parser.add_argument("--data", type=Path, required=True, help="MBPP's mbpp.jsonl")
    parser.add_argument("--workload", choices=WORKLOADS, default="mbpp")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--result", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.result:
        settings = parse_contender(args.contenders[0]) | WORKLOADS[args.workload]
        return measure(settings, args.data, args.steps, args.result)

    print("| contender | seconds a step | tokens an answer | ms a token | peak GB | time against the first |")
    print("|---|---|---|---|---|---|")
    first = None
    for contender in args.contenders:
        result = in_fresh_process(contender, args.workload, args.data, args.steps)
        per_token = sum(result["seconds"]) / (sum(result["lengths"]) * PROMPTS * GROUP)
        # Trainers draw different answers. Where those are most of the work, the ratio is per sampled token.
        cost = per_token if args.workload == "mbpp" else sum(result["seconds"])
        first = first or cost
        print(
            f"| {contender} | {', '.join(f'{s:.1f}' for s in result['seconds'])} "
            f"| {sum(result['lengths']) / args.steps:.0f} | {per_token * 1000:.2f} | {result['peak_gb']:.1f} "
            f"| {cost / first:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
