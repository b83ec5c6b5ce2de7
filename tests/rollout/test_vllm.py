"""Training with a server that samples: a stand-in for vLLM, with a real model."""

import sys
import threading
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch
from toy import disturb, held_out, lines, recipe, untimed_metrics
from toy_envs import Echo
from vllm_stand_in import StandIn

import redink
from redink import InputError, RedinkError
from redink.learn.job import open_job
from redink.learn.reinforcement import Reinforcement
from redink.model.policy import Policy
from redink.recipes import load_recipe


@pytest.fixture
def server(tiny_model):
    with StandIn(tiny_model) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def keys(tiny_model, tmp_path, server):
    vllm = {"url": server.url, "folder": str(tmp_path / "adapters"), "retries": 1}
    return recipe(tiny_model, tmp_path, vllm=vllm, rollout={"prompts": 2, "group": 2, "max_tokens": 4})


def gaps(run):
    return [line["logprob_gap_max"] for line in untimed_metrics(run)]


@pytest.mark.parametrize("more", [{}, {"env": Echo}, {"algorithm": "ppo"}])
def test_the_server_samples_the_present_policy_under_a_name_never_used_before(keys, server, tmp_path, more):
    server.settings["stops_after"] = 3  # for a reason of its own
    run = redink.train(keys | more, ["rollout.temperature=0.6"]).path
    redink.train(resume=run, steps=3)
    assert max(gaps(run)) < 1e-4 < untimed_metrics(run)[-1]["kl"] ** 2 * 1e4
    assert len(set(server.names)) == len(server.names) == 3
    assert not server.adapters and not any((tmp_path / "adapters").iterdir())
    assert 4 in {
        len(episode["tokens"]) / len(episode.get("env_turns", "1"))
        for episode in lines(run / "episodes/step-000001.jsonl")
    }


def test_greedy_answers_are_those_of_the_local_sampler(keys, tmp_path):
    keys |= {"eval": {"data": held_out(tmp_path)["data"]}, "steps": 1, "prompt": {"stop": ["e", "a"]}}
    runs = redink.train(keys), redink.train(keys, vllm=None, out=tmp_path / "local")
    served, local = (lines(run.path / "evaluations/valid-000000.jsonl") for run in runs)
    assert served == local


def test_a_servers_other_distribution_is_corrected_by_a_capped_ratio(keys, server):
    server.settings["noise"] = 0.2
    overrides = ["kl.coef=0", "optim.max_grad_norm=null", "vllm.max_ratio=1.1"]
    with open_job(load_recipe(keys, overrides)) as job:
        policy, gradients = disturb(Policy(job.source, job.config, print)), []
        method = Reinforcement(job, policy)
        method.optimizer.before_step = lambda: gradients.extend(
            p.grad.clone() for p in policy.parameters.values()
        )
        episodes = method.step(1).episodes
    plain, ratios = disturb(Policy(job.source, job.config.model_copy(update={"fast": False}), print)), []
    for episode in episodes:
        prompt = job.codec.encode_prompt(next(t for t in job.train_tasks if t.id == episode["task_id"]))
        logits = plain.model(torch.tensor([[*prompt, *episode["tokens"]]])).logits[0, len(prompt) - 1 : -1]
        logprobs = logits.log_softmax(-1)[range(len(logits)), episode["tokens"]]
        ratio = (logprobs.detach() - torch.tensor(server.sampled[tuple(episode["tokens"])])).exp()
        loss = -(ratio.clamp(max=1.1) * torch.tensor(episode["advantages"]) * logprobs).sum()
        (loss / sum(len(e["tokens"]) for e in episodes)).backward()
        ratios += ratio.tolist()
    assert min(ratios) < 0.95 and max(ratios) > 1.1
    ours = torch.cat([gradient.flatten() for gradient in gradients])
    expected = torch.cat([p.grad.flatten() for p in plain.parameters.values()])
    assert (ours - expected).norm() < 1e-3 * expected.norm()


def test_sampling_ahead_is_one_update_behind_and_skips_no_task_on_resume(keys, tmp_path):
    keys |= {"steps": 3, "optim": {"lr": 1e-3}, "eval": {"data": held_out(tmp_path)["data"], "every": 1}}
    ahead = redink.train(keys, ["vllm.ahead=true"]).path
    assert gaps(ahead)[0] < 1e-4 < min(gaps(ahead)[1:])
    redink.train(resume=ahead, steps=4)
    plain = redink.train(keys, steps=4, eval=None, out=tmp_path / "plain").path
    met = [[e["task_id"] for f in sorted(run.glob("episodes/*")) for e in lines(f)] for run in (ahead, plain)]
    assert met[0] == met[1]


def test_a_server_that_ignores_new_weights_stops_the_run(keys, server):
    server.settings["stale"] = True
    with pytest.raises(RedinkError, match=r"log-probs differ .* server"):
        redink.train(keys, ["optim.lr=0.1"])


def test_a_server_with_another_model_leaves_no_held_out_result(keys, server, tmp_path):
    server.settings["noise"] = 3.0
    with pytest.raises(RedinkError, match="Check that the server has this model"):
        redink.train(keys, eval=held_out(tmp_path))
    assert not any((tmp_path / "run" / "evaluations").iterdir())


def test_retries_are_bounded(keys, server, tmp_path):
    server.failures = 1
    assert len(gaps(redink.train(keys).path)) == 2
    server.failures = 1000
    with pytest.raises(RedinkError, match="answered 503"):
        redink.train(keys, out=tmp_path / "again")
    assert 1000 - server.failures <= 2 * 4


def test_the_key_is_sent_and_never_stored(keys, server, monkeypatch):
    server.settings["key"] = "a-secret-key"
    monkeypatch.setenv("VLLM_API_KEY", "a-secret-key")
    run = redink.train(keys, steps=1).path
    assert not any(b"a-secret-key" in file.read_bytes() for file in run.rglob("*") if file.is_file())


@pytest.mark.parametrize(
    ("settings", "override", "message"),
    [
        ({"processed": False}, "seed=0", "--logprobs-mode processed_logprobs"),
        ({"context": 8}, "seed=0", "in a context of 8"),
        ({"key": "k"}, "seed=0", "VLLM_API_KEY"),
        ({}, "lora=null", "VLLM_SERVER_DEV_MODE=1"),
        ({}, "rollout.top_p=0.9", "set rollout.top_p=1"),
        ({}, "vllm.url=localhost", "http://"),
        ({}, "vllm.url=http://me:secret@127.0.0.1", "VLLM_API_KEY"),
    ],
)
def test_a_server_that_cannot_serve_the_run_is_refused_at_the_start(
    keys, server, tmp_path, settings, override, message
):
    server.settings |= settings
    with pytest.raises(InputError, match=message):
        redink.train(keys, [override])
    assert not (tmp_path / "run").exists()


def test_a_server_without_adapters_is_told_its_flags(keys, server):
    server.settings["lora"] = False
    with pytest.raises(RedinkError, match="--enable-lora"):
        redink.train(keys)


def test_all_weights_are_sent_before_each_sampling_and_the_cache_is_emptied(keys, server, monkeypatch):
    """vLLM's library needs NCCL, so a direct copy stands in for it."""
    server.settings["dev"] = True

    def trainer_init(init_info, client, source):
        assert (client, init_info["world_size"], init_info["rank"]) == (server.url, 2, 0)
        return SimpleNamespace(send_weights=lambda: server.base.load_state_dict(source.state_dict()))

    transfer = SimpleNamespace(
        WeightTransferTrainerFactory=SimpleNamespace(trainer_init=trainer_init),
        HTTPVLLMWeightSyncClient=str,
        ModuleSource=lambda model: model,
    )
    modules = {
        "vllm": SimpleNamespace(__spec__=ModuleSpec("vllm", None)),
        "vllm.distributed": SimpleNamespace(weight_transfer=transfer),
        "vllm.distributed.weight_transfer": transfer,
        "vllm.distributed.weight_transfer.nccl_engine": SimpleNamespace(NCCLTrainerInitInfo=dict),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    assert max(gaps(redink.train(keys, lora=None).path)) < 1e-4
    assert server.routes.count("/reset_prefix_cache") == 2
