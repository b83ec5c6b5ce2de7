"""Training with a server that samples: a stand-in for vLLM, with a real model."""

import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from steps import no_live_report, record_gradients  # noqa: F401
from tiny import make_tokenizer
from toy import disturb, held_out, lines, recipe, untimed_metrics, write_tasks
from toy_envs import Echo
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from vllm_stand_in import FakeVllmServer

import redink
from redink import InputError, RedinkError
from redink.config import VllmConfig
from redink.learn.context import open_context
from redink.learn.step import RLTrainer
from redink.model.policy import Policy
from redink.recipes import load_recipe
from redink.rollout.vllm.client import Client
from redink.rollout.vllm.weights import CheckpointWeights


@contextmanager
def fake_server(model):
    with FakeVllmServer(model) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def server(tiny_model):
    with fake_server(tiny_model) as server:
        yield server


@pytest.fixture
def keys(tiny_model, tmp_path, server):
    vllm = {"url": server.url, "folder": str(tmp_path / "adapters"), "retries": 1}
    # Few kinds of layer, because each run first probes the server with every kind.
    lora = {"rank": 4, "alpha": 8, "target_modules": ["v_proj", "down_proj"]}
    return recipe(
        tiny_model, tmp_path, vllm=vllm, lora=lora, rollout={"prompts": 2, "group": 2, "max_tokens": 4}
    )


def gaps(run):
    return [line["logprob_gap_max"] for line in untimed_metrics(run)]


@pytest.mark.parametrize("more", [{"lora": {"rank": 4, "alpha": 8}}, {"env": Echo}, {"algorithm": "ppo"}])
def test_the_server_samples_the_present_policy_under_a_name_never_used_before(keys, server, tmp_path, more):
    server.settings["stops_after"] = 3  # for a reason of its own
    run = redink.train(keys | more, ["rollout.temperature=0.6"]).path
    redink.train(resume=run, steps=3)
    assert max(gaps(run)) < 1e-4 < untimed_metrics(run)[-1]["kl"] ** 2 * 1e4
    assert len(set(server.names)) == len(server.names) >= 3
    assert not server.adapters and not any((tmp_path / "adapters").iterdir())
    assert 4 in {
        len(episode["tokens"]) / len(episode.get("env_turns", "1"))
        for episode in lines(run / "episodes/step-000001.jsonl")
    }


def test_greedy_answers_are_those_of_the_local_sampler(keys, tmp_path):
    stop = ["never", "said", "by", "this", "model", "e", "a"]  # more than vLLM takes
    keys |= {"eval": {"data": held_out(tmp_path)["data"]}, "steps": 1, "prompt": {"stop": stop}}
    runs = redink.train(keys), redink.train(keys, vllm=None, out=tmp_path / "local")
    served, local = (lines(run.path / "evaluations/valid-000000.jsonl") for run in runs)
    assert served == local


def test_a_servers_other_distribution_is_corrected_by_a_capped_ratio(keys, server):
    server.settings["noise"] = 0.2
    overrides = ["kl.coef=0", "optim.max_grad_norm=null", "vllm.max_ratio=1.1"]
    with open_context(load_recipe(keys, overrides)) as context:
        policy = disturb(Policy(context.source, context.config, print))
        trainer = RLTrainer(context, policy)
        gradients = record_gradients(trainer, policy)
        episodes = trainer.step(1).episodes
    plain, ratios = (
        disturb(Policy(context.source, context.config.model_copy(update={"fast": False}), print)),
        [],
    )
    for episode in episodes:
        prompt = context.codec.encode_prompt(
            next(t for t in context.train_tasks if t.id == episode["task_id"])
        )
        logits = plain.model(torch.tensor([[*prompt, *episode["tokens"]]])).logits[0, len(prompt) - 1 : -1]
        logprobs = logits.log_softmax(-1)[range(len(logits)), episode["tokens"]]
        ratio = (logprobs.detach() - torch.tensor(server.sampled[tuple(episode["tokens"])])).exp()
        loss = -(ratio.clamp(max=1.1) * torch.tensor(episode["advantages"]) * logprobs).sum()
        (loss / sum(len(e["tokens"]) for e in episodes)).backward()
        ratios += ratio.tolist()
    assert min(ratios) < 0.95 and max(ratios) > 1.1
    ours = gradients[0]
    expected = torch.cat([p.grad.flatten() for p in plain.parameters.values()])
    assert (ours - expected).norm() < 1e-3 * expected.norm()


def test_sampling_ahead_is_one_update_behind_and_skips_no_task_on_resume(keys, tmp_path):
    keys |= {
        "steps": 3,
        "optim": {"lr": 1e-3},
        "eval": {"data": write_tasks(tmp_path / "valid.jsonl", ["Check"]), "every": 1},
    }
    ahead = redink.train(keys, ["vllm.ahead=true"]).path
    assert gaps(ahead)[0] < 1e-4 < min(gaps(ahead)[1:])
    redink.train(resume=ahead, steps=4)
    plain = redink.train(keys, steps=4, eval=None, out=tmp_path / "plain").path
    met = [[e["task_id"] for f in sorted(run.glob("episodes/*")) for e in lines(f)] for run in (ahead, plain)]
    assert met[0] == met[1]


def test_sampling_ahead_takes_the_next_steps_tasks_probes_and_temperature(keys, tmp_path):
    keys |= {
        "steps": 3,
        "optim": {"lr": 0},
        "rewards": {"r": lambda task, answer: task.id.endswith("1") * sum(answer.encode())},
    }
    parts = ["curriculum=true", "rollout.group=3", "rollout.probe=2", "rollout.min_entropy=50"]
    ahead = redink.train(keys, [*parts, "vllm.ahead=true"]).path
    plain = redink.train(keys, parts, out=tmp_path / "plain").path
    assert untimed_metrics(ahead) == untimed_metrics(plain)
    assert untimed_metrics(plain)[-1]["curriculum/skipped"] > 0


def test_a_server_that_ignores_new_weights_stops_the_run(keys, server):
    with pytest.raises(RedinkError, match=r"log-probs differ .* server"):
        redink.train(keys, ["optim.lr=0.1"], callback=lambda *_: server.settings.update(stale=True))


@pytest.mark.parametrize("skipped", [("embed_tokens", "lm_head"), ("k_proj",), ()])
def test_a_server_must_apply_every_layer_of_the_adapter(keys, server, tmp_path, skipped):
    server.settings["skipped"] = skipped
    keys |= {"lora": {"target_modules": ["embed_tokens", "k_proj", "up_proj", "lm_head"]}}
    if not skipped:
        assert max(gaps(redink.train(keys).path)) < 1e-4
        return
    with pytest.raises(RedinkError, match=f"on {', '.join(skipped)}, so .*--enable-lora-embedding-modules"):
        redink.train(keys, eval=held_out(tmp_path))
    assert not list((tmp_path / "run").rglob("*-0000*.jsonl"))
    assert not server.adapters and not any((tmp_path / "adapters").iterdir())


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


def test_the_key_goes_to_no_proxy_and_follows_no_redirect(server, tiny_model, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "a-secret-key")
    with fake_server(tiny_model) as other:
        other.settings["key"] = server.settings["key"] = "a-secret-key"
        for name, value in {"http_proxy": other.url, "no_proxy": ""}.items():
            monkeypatch.setenv(name, value)
        client = Client(VllmConfig(url=server.url))
        assert client.get("/version") and not other.routes
        server.moved_to = other.url
        with pytest.raises(RedinkError, match="wants a key"):
            client.get("/version")
        assert other.routes == ["/version"]


@pytest.mark.parametrize(
    ("settings", "override", "message"),
    [
        ({"processed": False}, "seed=0", "--logprobs-mode processed_logprobs"),
        ({"context": 8}, "seed=0", "in a context of 8"),
        ({"key": "k"}, "seed=0", "VLLM_API_KEY"),
        ({}, "lora=null", "VLLM_SERVER_DEV_MODE=1"),
        ({"dev": True}, "lora=null", "pip install vllm==0.36.0"),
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


@pytest.fixture
def library(server, tmp_path, monkeypatch):
    """vLLM's library needs NCCL, so a direct copy stands in for it."""
    server.settings["dev"] = True

    def trainer_init(init_info, client, source):
        assert (client, init_info["world_size"], init_info["rank"]) == (server.url, 2, 0)
        return SimpleNamespace(send_weights=lambda: server.receive(dict(source.named_parameters())))

    transfer = SimpleNamespace(
        WeightTransferTrainerFactory=SimpleNamespace(trainer_init=trainer_init),
        HTTPVLLMWeightSyncClient=lambda base_url, timeout: base_url,
        ModuleSource=lambda module: module,
    )
    modules = {
        "vllm": SimpleNamespace(),
        "vllm.distributed": SimpleNamespace(weight_transfer=transfer),
        "vllm.distributed.weight_transfer": transfer,
        "vllm.distributed.weight_transfer.nccl_engine": SimpleNamespace(NCCLTrainerInitInfo=dict),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    about = tmp_path / "site" / "vllm-0.dist-info" / "METADATA"
    about.parent.mkdir(parents=True)
    about.write_text("Name: vllm\nVersion: 0.36.0+cu130\n")
    monkeypatch.syspath_prepend(tmp_path / "site")
    return about


def test_all_weights_are_sampled_as_sent_on_a_server_that_cannot_empty_its_cache(
    keys, server, library, tmp_path
):
    server.settings["in_other_use"] = True
    assert max(gaps(redink.train(keys, ["optim.lr=1e-3"], lora=None).path)) < 1e-4
    with pytest.raises(InputError, match="weights that another run trained"):
        redink.train(keys, out=tmp_path / "adapter")
    library.write_text("Name: vllm\nVersion: 0.29.0\n")
    with pytest.raises(InputError, match=r"pip install vllm==0\.36\.0"):
        redink.train(keys, lora=None, out=tmp_path / "older")


SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
SHAPE |= {"num_key_value_heads": 2, "vocab_size": len(make_tokenizer())}
EXPERTS = SHAPE | {"num_experts_per_tok": 2}
HYBRID = SHAPE | {"layer_types": ["linear_attention", "full_attention"]}
TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("mixtral", EXPERTS | {"num_local_experts": 3}),
        ("qwen3_moe", EXPERTS | {"num_experts": 3, "moe_intermediate_size": 16}),
        ("qwen3_5", {"text_config": HYBRID, "vision_config": TOWER}),
    ],
)
def test_weights_that_transformers_renames_or_fuses_are_sent_as_their_files_have_them(
    kind, settings, tmp_path
):
    maker = AutoModelForImageTextToText if "vision_config" in settings else AutoModelForCausalLM
    maker.from_config(AutoConfig.for_model(kind, **settings)).save_pretrained(tmp_path)
    stored = {n: w for n, w in load_file(tmp_path / "model.safetensors").items() if ".visual." not in n}
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert dict(model.named_parameters()).keys() != stored.keys()
    with torch.no_grad():
        for weight in model.parameters():
            weight += 1
    sent = dict(CheckpointWeights(model).named_parameters())
    assert sent.keys() == stored.keys()
    assert all(torch.equal(weight, stored[name] + 1) for name, weight in sent.items())
