"""Two CPU processes under torchrun, against one."""

import json
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import rank_worker
import torch
import toy_envs
import zero_drill
from commands import write
from safetensors.torch import load_file
from steps import no_live_report  # noqa: F401
from tiny import save_tiny_model
from toy import PROMPTS, held_out, lines, recipe, untimed_metrics, write_tasks
from vllm_stand_in import FakeVllmServer

import redink
from redink.parallel.group import ProcessGroup, partition

# Three groups for two processes, in small passes, so that one process has fewer of its own.
COMMON = [
    "rollout.prompts=3",
    "token_budget=48",
    "optim.lr=1e-3",
    "optim.eps=1e-3",
    "optim.max_grad_norm=0.5",
]
PPO = ["algorithm=ppo", "update.minibatches=2", "score.normalize=true", "kl.target=0.1", "kl.horizon=10"]
CASES = {
    "grpo": ["credit=dense"],
    "ppo": [*PPO, "critic.warmup=1", "steps=3", "gradient_checkpointing=true"],
    "all-weights": ["lora=null", "loss.entropy=0.1"],
    "plain": ["fast=false", "rollout.prompts=1"],
    "adapter": [],
    "env": [f"env={toy_envs.__file__}:Echo", "rollout.group=2"],
    "faults": [f"rewards.toy.use={Path(__file__).parents[1]}/toy.py:brittle", "kl.coef=0"],
    "prefixes": [
        f"rewards.toy.use={Path(__file__).parents[1]}/toy.py:picky",
        *("restarts=true", "hints=true", "prompt.demonstration=So it is."),
    ],
    "sft": ["algorithm=sft", "rewards.toy=null"],
    "dpo": ["algorithm=dpo"],
    "teacher": ["algorithm=distill", "rewards.toy=null"],
    "self": [
        "algorithm=distill",
        "teacher=self",
        f"rewards.toy.use={Path(__file__).parents[1]}/toy.py:telling",
    ],
}
UNSHARDED = {"critic": [*PPO, "critic.separate=true"], "reward-model": ["algorithm=reward-model"]}
SAMPLING = {"sampling": [*CASES["faults"], "curriculum=true", "rollout.probe=2", "rollout.min_entropy=50"]}
# What changes only the episodes or the frozen passes runs sharded, and in one of the modes that are not.
LEFT_OUT = {"ddp": {"adapter", "faults"}, "deepspeed": {"env", "prefixes", "teacher", "self"}}
RUNS = [
    *((name, mode) for name in CASES | UNSHARDED for mode in LEFT_OUT if name not in LEFT_OUT[mode]),
    *((name, "fsdp") for name in CASES),
    ("sampling", "ddp"),
]


def environment(**more):
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo", **more}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def model(folder):
    return save_tiny_model(folder / "model", eos_token_id=list(range(1, 30)), tie_word_embeddings=True)


@pytest.fixture(scope="module")
def server(model):
    with FakeVllmServer(model) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield [f"vllm.url={server.url}", "vllm.ahead=true", "rollout.max_tokens=3", "rollout.group=2"]
        server.shutdown()


@pytest.fixture(scope="module")
def case(folder, model):
    base = recipe(model, folder, device="cpu")
    adapter = str(redink.train(base, out=folder / "start").path)
    pairs = [{"prompt": prompt, "chosen": prompt[::-1], "rejected": "No."} for prompt in PROMPTS]
    paired = {"data": str(write(folder / "pairs.jsonl", *pairs))}
    taught = {"data": write_tasks(folder / "taught.jsonl", completion="Gladly.")}
    taught["eval"] = {"test": write_tasks(folder / "unseen.jsonl", ["a", "b", "c"], completion="Yes.")}
    keys = {"grpo": {"eval": held_out(folder, 1)}, "adapter": {"model": adapter}, "sft": taught}
    keys |= {"dpo": paired, "reward-model": paired}
    keys["teacher"] = {"teacher": {"model": adapter}, "eval": taught["eval"]}

    def make(name, mode, *more):
        overrides = [*COMMON, *(CASES | UNSHARDED | SAMPLING)[name], f"out={folder / name}-{mode}", *more]
        return {"recipe": base | keys.get(name, {}), "overrides": overrides}

    return make


@pytest.fixture(scope="module")
def ranks(folder, case, server):
    """What each of two processes saw. One launch serves every case, since most of its time is imports."""
    cases = {f"{name}-{mode}": case(name, mode, f"parallel={mode}") for name, mode in RUNS}
    redink.train(**case("ppo", "one-then-two", "steps=2"))
    cases["one-then-two"] = {"resume": str(folder / "ppo-one-then-two"), "steps": 3, "parallel": "fsdp"}
    cases["two-then-one"] = case("ppo", "two-then-one", "steps=2", "parallel=fsdp")
    cases["bfloat16"] = case("adapter", "bfloat16", "parallel=fsdp", "dtype=bfloat16")
    redink.train(**case("ppo", "one-then-zero", "steps=1"))  # within the warm-up: the policy has no moments
    cases["one-then-zero"] = {
        "resume": str(folder / "ppo-one-then-zero"),
        "steps": 2,
        "parallel": "deepspeed",
    }
    cases["zero-then-zero"] = cases["one-then-zero"] | {"steps": 3}
    cases["zero-then-one"] = case("ppo", "zero-then-one", "steps=2", "parallel=deepspeed")
    cases["bfloat16-zero"] = case("adapter", "bfloat16-zero", "parallel=deepspeed", "dtype=bfloat16")
    cases["bfloat16-head"] = case("reward-model", "bfloat16-head", "parallel=deepspeed", "dtype=bfloat16")
    cases["served"] = case("adapter", "served", "parallel=fsdp", *server)
    stop = ["monitors.reward.threshold=-1", "monitors.reward.action=stop"]
    cases |= {
        f"stopped-{m}": case("ppo", f"stopped-{m}", f"parallel={m}", *stop) for m in ("fsdp", "deepspeed")
    }
    for name, short in {"reference": [0], "backward": [1], "forward": [0, 1]}.items():
        cases[name] = case("adapter", name, "token_budget=896") | {"out_of_memory": (short, name)}
    cases["no-retry"] = case("adapter", "no-retry", "parallel=deepspeed", "token_budget=896")
    cases["no-retry"] |= {"out_of_memory": ([0, 1], "reference")}
    file = folder / "cases.json"
    file.write_text(json.dumps(cases))
    torchrun = "import warm_imports, torch.distributed.run as run; run.main()"
    launch = [
        "-c",
        torchrun,
        "--run-path",
        "--start-method=fork",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    command = [sys.executable, *launch, f"--master-port={free_port()}", rank_worker.__file__, file]
    with subprocess.Popen(command, env=environment()) as launcher:
        try:
            assert launcher.wait(900) == 0
        finally:
            launcher.terminate()  # which it passes on, as it could not a kill
    return [torch.load(folder / f"rank-{rank}.pt") for rank in range(2)]


@pytest.fixture(scope="module")
def alone(case):
    runs = {}
    return lambda name: runs.get(name) or runs.setdefault(name, rank_worker.run(case(name, "alone")))


def assert_same_tensors(first, second, within=2e-4):
    assert first.keys() == second.keys()
    ours, theirs = (torch.cat([tensors[name].flatten() for name in first]) for tensors in (first, second))
    assert (ours - theirs).norm() <= within * theirs.norm() > 0


def assert_same_run(run, expected):
    run, expected = Path(run), Path(expected)
    for ours, theirs in zip(untimed_metrics(run), untimed_metrics(expected), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-4)
    for file in expected.glob("episodes/*"):
        tokens = [[e["tokens"] for e in lines(place / "episodes" / file.name)] for place in (run, expected)]
        assert tokens[0] == tokens[1]
    last = max(expected.glob("checkpoints/*"))
    for file in last.rglob("*.safetensors"):
        assert_same_tensors(load_file(run / file.relative_to(expected)), load_file(file))


@pytest.mark.parametrize(("name", "mode"), RUNS)
def test_two_processes_have_the_gradients_and_leave_the_run_of_one(ranks, alone, name, mode):
    expected = alone(name)
    for seen in (rank[f"{name}-{mode}"] for rank in ranks):
        for ours, theirs in zip(seen["gradients"], expected["gradients"], strict=True):
            assert_same_tensors(ours, theirs)
        assert seen["summary"]["checkpoint"] == expected["summary"]["checkpoint"]
        assert seen["summary"]["after"] == pytest.approx(expected["summary"]["after"], abs=1e-4)
    assert_same_run(seen["path"], expected["path"])


@pytest.mark.parametrize("name", ["grpo", "ppo", "all-weights"])
def test_fsdp_really_shards_and_its_processes_make_equal_passes(ranks, name):
    first, second = (rank[f"{name}-fsdp"] for rank in ranks)
    trained = {weight for weight in first["gradients"][-1] if not weight.startswith("critic.")}
    assert first["sharded"] == second["sharded"] == trained != set()
    assert first["passes"] == second["passes"] > first["padding"] + second["padding"] > 0
    assert all(rank[f"{name}-ddp"]["passes"] and not rank[f"{name}-ddp"]["sharded"] for rank in ranks)


@pytest.mark.parametrize("name", ["grpo", "ppo", "all-weights"])
def test_deepspeed_really_partitions_and_its_processes_make_equal_passes(ranks, name):
    first, second = (rank[f"{name}-deepspeed"] for rank in ranks)
    sizes = [gradient.numel() for gradient in first["gradients"][-1].values()]
    assert first["held"]["moments"] + second["held"]["moments"] == sum(sizes)
    for held in (first["held"], second["held"]):
        assert held["moments"] == pytest.approx(sum(sizes) / 2, abs=4)
        # DeepSpeed keeps the whole gradient of a weight that lies across a border.
        assert held["moments"] <= held["gradients"] <= held["moments"] + max(sizes) < sum(sizes)
    assert first["passes"] == second["passes"] > first["padding"] + second["padding"] > 0


def test_deepspeed_clips_drops_and_skips_weights_as_one_process_does(ranks):
    updates, refusal = ranks[0]["drill"]
    expected = zero_drill.Drill(ProcessGroup()).run()
    assert [norm is None for norm, _ in expected] == [False, False, True, False, False]
    for (norm, tensors), (their_norm, theirs) in zip(updates, expected, strict=True):
        assert norm == pytest.approx(their_norm)
        torch.testing.assert_close(tensors, theirs)
    assert "reached different weights" in refusal


@pytest.mark.parametrize("phase", ["reference", "forward", "backward"])
def test_when_a_process_runs_out_of_memory_both_go_on_with_smaller_passes(ranks, alone, phase):
    first, second = (rank[phase] for rank in ranks)
    assert first["failures"] + second["failures"] and first["budget"] == second["budget"] < 896
    assert_same_run(first["path"], alone("adapter")["path"])


def test_passes_that_hold_collectives_stop_with_the_budget_to_resume_with(ranks):
    assert all("parallel=deepspeed. Resume with token_budget=" in rank["no-retry"]["error"] for rank in ranks)


def test_only_the_main_rank_calls_the_callback(ranks):
    assert [[line["step"] for line in rank["grpo-ddp"]["called"]] for rank in ranks] == [[1, 2], []]


def test_two_processes_sample_ahead_on_a_server_as_one_does(ranks, case, server):
    expected = redink.train(**case("adapter", "served-alone", *server)).path
    assert_same_run(ranks[0]["served"]["path"], expected)


@pytest.mark.parametrize("mode", ["fsdp", "deepspeed"])
def test_a_stop_on_the_main_rank_ends_both_with_a_checkpoint_that_resumes(ranks, alone, folder, mode):
    first, second = (rank[f"stopped-{mode}"]["error"] for rank in ranks)
    assert "monitor stopped the run" in first and "Another process" in second
    run = folder / f"ppo-stopped-{mode}"
    assert [path.name for path in run.glob("checkpoints/*")] == ["step-000001"]
    redink.train(resume=run, overrides=["monitors.reward.action=ignore"])
    assert_same_run(run, alone("ppo")["path"])


def test_a_run_resumes_with_another_number_of_processes(ranks, alone, folder):
    for name in ("two-then-one", "zero-then-one"):
        redink.train(resume=folder / f"ppo-{name}", steps=3)
    for name in ("one-then-two", "two-then-one", "one-then-zero", "zero-then-one"):
        assert_same_run(folder / f"ppo-{name}", alone("ppo")["path"])


@pytest.mark.parametrize("name", ["bfloat16", "bfloat16-zero", "bfloat16-head"])
def test_a_float32_adapter_trains_on_frozen_bfloat16_weights(ranks, name):
    assert all(line["grad_norm"] > 0 for line in untimed_metrics(Path(ranks[0][name]["path"])))


def test_deepspeed_and_fsdp_agree_on_frozen_bfloat16_weights(ranks):
    sharded, partitioned = (ranks[0][name]["gradients"][0] for name in ("bfloat16", "bfloat16-zero"))
    assert_same_tensors(partitioned, sharded, within=0.05)  # their products round differently


# The command as ranks 0 and 1, which share their imports. Only the first is heard.
BOTH_RANKS = """
import os, warm_imports
from redink.cli import main

other = os.fork()
os.environ["RANK"] = "0" if other else "1"
if not other:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
try:
    main()
finally:
    print("the other ended with", os.waitstatus_to_exitcode(os.waitpid(other, 0)[1]))
"""


def test_a_process_that_dies_ends_the_other_with_an_error_and_a_checkpoint(tiny_model, tmp_path):
    (tmp_path / "r.py").write_text(
        "import os\n"
        "def r(completions, trainer_state, **_):\n"
        "    if os.environ['RANK'] == '1' and trainer_state.global_step == 1: os._exit(9)\n"
        "    return [len(completion) for completion in completions]\n"
    )
    keys = recipe(tiny_model, tmp_path, device="cpu", rewards={"r": f"{tmp_path}/r.py:r"})
    (tmp_path / "recipe.yaml").write_text(json.dumps(keys))
    # With no launcher, which would end the survivor itself.
    place = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    command = [sys.executable, "-c", BOTH_RANKS, "train", tmp_path / "recipe.yaml"]
    first = subprocess.run(command, env=environment(**place), capture_output=True, timeout=300)
    assert (first.returncode, first.stdout.splitlines()[-1]) == (1, b"the other ended with 9")
    assert b"Saved at step 1" in first.stderr and b"Another process of this run has ended" in first.stderr


def test_a_partition_balances_cost_and_not_count():
    assert partition([1, 9, 2, 3, 3], 2) == [[1], [0, 2, 3, 4]]
    assert partition([5], 3) == [[0], [], []]
