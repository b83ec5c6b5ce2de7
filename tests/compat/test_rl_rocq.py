"""RL-rocq's Hydra file as a recipe."""

import shutil

import pytest
import yaml
from commands import read, redink

from redink import InputError
from redink.recipes import load_recipe
from redink.training import open_recipe

CONFIG = """
data: {dir: data}
model: some/model
training_args:
  output_dir: outputs/${training_args.run_name}
  run_name: mine
  learning_rate: 5e-6
  per_device_train_batch_size: 4
  num_generations: 2
  max_completion_length: 8
  num_train_epochs: 1
  use_vllm: true
hydra: {help: {template: "${hydra.help.header}"}}
defaults: [_self_, {language: rocq}]
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "conf" / "language").mkdir(parents=True)
    (tmp_path / "conf" / "config.yaml").write_text(CONFIG)
    (tmp_path / "data").mkdir()
    for n in range(25):
        (tmp_path / "data" / f"t{n}.v").write_text(f"Theorem t{n} : {n} = {n}.\nProof.\n")
    return tmp_path


def test_the_published_file_is_translated(shared_data, here, capsys):
    shutil.copy(shared_data / "rl-rocq" / "config.yaml", here / "conf")
    config = open_recipe("conf/config.yaml", ["training_args.learning_rate=1e-5", "kl.coef=0.1"], {})
    assert (config.lora, config.epochs, config.steps, config.data[0].source) == (None, 1, None, "data")
    assert (config.rollout.prompts, config.rollout.group, config.rollout.max_tokens) == (1, 4, 200)
    optim = config.optim
    assert (optim.lr, optim.betas, optim.warmup, optim.schedule) == (1e-5, (0.9, 0.99), 3, "cosine")
    assert (config.kl.coef, config.out) == (0.1, "outputs/Qwen-0.5B-GRPO")
    printed = capsys.readouterr().out
    assert load_recipe(yaml.safe_load(printed)) == config
    idle = [
        line.split()[4].removeprefix("training_args.") for line in printed.splitlines() if "No effect" in line
    ]
    assert idle == [
        *("run_name", "logging_steps", "log_on_each_node", "use_vllm", "vllm_gpu_memory_utilization"),
        *("vllm_device", "hydra", "defaults"),
    ]


def test_defaults_and_hydras_prefixes_are_followed(here, capsys):
    (here / "conf" / "language" / "rocq.yaml").write_text("address: 127.0.0.1\ntimeout: 3")
    (here / "conf" / "mine.yaml").write_text("defaults: [config]\nmodel: other/model")
    overrides = ["+training_args.max_steps=7", "~training_args.learning_rate", "hydra.run.dir=."]
    config = open_recipe("conf/mine.yaml", overrides, {})
    assert (config.model, config.sandbox.timeout, config.steps, config.optim.lr) == (
        "other/model",
        3,
        7,
        1e-6,
    )
    assert "rewards.proof.server" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("training_args.learning_rat=1", "Did you mean 'training_args.learning_rate'"),
        ("training_args.learning_rate=fast", "It comes from training_args.learning_rate"),
        ("training_args.num_generations=0", "training_args.num_generations is 0"),
        ("training_args.run_name=${now:%H}", "cannot resolve training_args"),
    ],
)
def test_a_bad_override_is_named(override, message):
    with pytest.raises(InputError, match=message):
        open_recipe("conf/config.yaml", [override], {})


def test_a_missing_config_is_named():
    outcome = redink("train", "--config-name", "other")
    assert outcome.code == 2 and "no config 'other' in conf/" in outcome.err


def test_it_trains_all_weights_on_the_folder(coq, tiny_model, here):
    overrides = (f"model={tiny_model}", "training_args.num_train_epochs=0.1", "sandbox.workers=1")
    outcome = redink("train", "--config-name", "config.yaml", *overrides)
    assert outcome.code == 0, outcome.err
    run = here / "outputs" / "mine"
    assert [step["faults"] for step in read(run / "metrics.jsonl")] == [0, 0]
    assert (run / "checkpoints" / "step-000002" / "model.safetensors").is_file()
