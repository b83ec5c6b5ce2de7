"""redink.trl against TRL's own trainer, which is fed the completions that redink sampled."""

import zlib

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from steps import no_live_report  # noqa: F401
from tiny import save_tiny_model
from toy import PROMPTS
from transformers import TrainerCallback

import redink.trl

COMMON = {
    "max_steps": 4,
    "num_generations": 4,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 4,
    "max_completion_length": 8,
    "temperature": 0.8,
    "learning_rate": 0.2,
    "adam_epsilon": 0.01,  # or AdamW would magnify the rounding of a gradient near 0
    "max_grad_norm": 0,
    "shuffle_dataset": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "bf16": False,
    "use_cpu": True,
    "gradient_checkpointing": False,
    "disable_tqdm": True,
}
# One generation batch for four updates, of two micro-batches each. The first is on-policy.
OFF_POLICY = {"steps_per_generation": 4, "gradient_accumulation_steps": 2, "num_iterations": 2, "beta": 0.1}
LOSS_TYPES = ("grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo")
CASES = {
    **{kind: OFF_POLICY | {"loss_type": kind, "mask_truncated_completions": True} for kind in LOSS_TYPES},
    "defaults": {"max_steps": 3},
    "gspo": OFF_POLICY | {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.02},
    "other clips": OFF_POLICY
    | {"epsilon_high": 0.1, "delta": 1.2, "off_policy_mask_threshold": 0.01, "use_bias_correction_kl": False},
    "two generations an update": {
        "max_steps": 2,
        "steps_per_generation": 2,
        "scale_rewards": "batch",
        "entropy_coef": 0.1,
    },
    "gdpo": {"max_steps": 2, "multi_objective_aggregation": "normalize_then_sum"},
    "all weights": {
        "max_steps": 5,
        "learning_rate": 0.01,
        "scale_rewards": False,
        "weight_decay": 0.5,
        "max_grad_norm": 0.1,
        "lr_scheduler_type": "cosine",
        "warmup_steps": 0.25,
    },
}
CASES["cispo"] |= {"epsilon_high": 1.1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Many ids end a turn, so completions differ in length."""
    return str(save_tiny_model(tmp_path_factory.mktemp("model"), eos_token_id=list(range(1, 60))))


def hashed(completion_ids, shift, **_):
    numbers = [zlib.crc32(bytes(str(ids), "ascii")) for ids in completion_ids]
    return [None if n % 5 == 0 else n / 2**32 + own for n, own in zip(numbers, shift, strict=True)]


async def sometimes(completion_ids, **_):
    return [float(len(ids)) if sum(ids) % 2 else None for ids in completion_ids]


class Recorder(TrainerCallback):
    """Each update's gradient, and the weights after it. With `follow`, it then takes those weights."""

    def __init__(self, follow=None):
        self.gradients, self.weights, self._follow = [], [], follow

    def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        # Both sides have the same groups, perhaps in another order.
        self.gradients.append(torch.cat([w.grad.flatten() for w in sorted(weights, key=lambda w: w.ndim)]))

    def on_step_end(self, args, state, control, model, **_):
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        self.weights.append(torch.nn.utils.parameters_to_vector(weights).detach())
        if self._follow:
            torch.nn.utils.vector_to_parameters(self._follow.weights[len(self.weights) - 1].clone(), weights)


def relative_error(mine, expected):
    return (mine - expected).norm() / expected.norm()


@pytest.mark.parametrize("case", CASES)
def test_each_update_is_trls(model, tmp_path, monkeypatch, case):
    # Each side deals completions to its updates by random numbers of its own.
    monkeypatch.setattr("redink.learn.step.shuffled", lambda items, random: list(items))
    monkeypatch.setattr("trl.trainer.grpo_trainer.shuffle_sequence_dict", lambda batch: batch)
    is_chat = case != "defaults"
    prompts = [[{"role": "user", "content": text}] if is_chat else text for text in PROMPTS[:5]]
    prompts = prompts[:4] if case == "two generations an update" else prompts
    rows = Dataset.from_dict({"prompt": prompts, "shift": range(len(prompts))})
    seen = {}

    def watch(prompts, completions, completion_ids, trainer_state, **_):
        seen.setdefault(
            trainer_state.global_step, list(zip(prompts, completions, completion_ids, strict=True))
        )
        return [None] * len(prompts)

    def make(library, recorder, third):
        keys = COMMON | CASES[case] | {"reward_weights": [1.0, 0.3, 0.0]}
        return library.GRPOTrainer(
            model,
            [hashed, sometimes, third],
            library.GRPOConfig(str(tmp_path / library.__name__), **keys),
            rows,
            callbacks=[recorder],
            peft_config=None if case == "all weights" else LoraConfig(r=4, target_modules="all-linear"),
        )

    ours = make(redink.trl, own := Recorder(), watch)
    ours.train()
    sampled, replayed = [one for batch in seen.values() for one in batch], []

    def watch_trl(prompts, completions, completion_ids, **_):
        replayed.extend(zip(prompts, completions, completion_ids, strict=True))
        return [None] * len(prompts)

    theirs = make(trl, other := Recorder(follow=own), watch_trl)
    monkeypatch.setattr(
        theirs,
        "_generate_single_turn",
        lambda prompt_ids, *_: ([ids for *_, ids in sampled[len(replayed) :][: len(prompt_ids)]], None, None),
    )
    theirs.train()

    assert replayed == sampled
    assert len(own.gradients) == ours.args.max_steps
    assert relative_error(torch.cat(own.gradients), torch.cat(other.gradients)) < 1e-5
    # Float32 rounds a small gradient worse: in one update, TRL's is 6e-6 from its own in float64.
    assert max(map(relative_error, own.gradients, other.gradients)) < 3e-5
    for mine, expected in zip(own.weights, other.weights, strict=True):
        torch.testing.assert_close(mine, expected, atol=1e-5, rtol=1e-4)

    logs = [trainer.state.log_history[:-1] for trainer in (ours, theirs)]
    same = ["step", "epoch", "learning_rate", "loss", "grad_norm", "num_tokens"]
    same += ["reward", "rewards/hashed/mean", "rewards/sometimes/mean", "completions/clipped_ratio"]
    if case != "two generations an update":  # of which TRL takes the mean of the two
        same += ["reward_std", "rewards/hashed/std", "completions/max_terminated_length"]
    else:
        same = same[:6]
    for mine, expected in zip(*logs, strict=True):
        names = [name for name in same if name in expected]
        assert [mine[n] for n in names] == pytest.approx([expected[n] for n in names], rel=1e-3, abs=1e-5)
    if "num_iterations" in CASES[case] and case not in ("sapo", "vespo"):
        name = "cispo_clip_ratio" if case == "cispo" else "clip_ratio/region_mean"
        assert all(any(line[name] for line in lines) for lines in logs)
