"""Every argument of the installed TRL is honoured, harmless or refused by name."""

import copy
import inspect
import re
from dataclasses import MISSING, dataclass, fields
from pathlib import Path

import pytest
import trl
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from tiny import save_tiny_model
from transformers import AutoModelForCausalLM, HfArgumentParser

import redink.trl
from redink import InputError
from redink.trl import GRPOConfig, GRPOTrainer, support
from redink.trl.recipe import translate

HARMLESS = frozenset().union(*support.HARMLESS.values())
FIELDS = {field.name: field for field in fields(GRPOConfig)}
REFUSED = FIELDS.keys() - HARMLESS - support.TRANSLATED - support.FOLLOWED
ROWS = [{"prompt": "Hi"}]
OTHER = {
    "chat_template_kwargs": {"enable_thinking": False},
    "generation_batch_size": 16,
    "generation_kwargs": {"max_new_tokens": 3},
    "importance_sampling_level": "sequence",
    "loss_type": "grpo",
    "lr_scheduler_kwargs": {"num_cycles": 2},
    "lr_scheduler_type": "cosine",
    "multi_objective_aggregation": "normalize_then_sum",
    "num_generations": 4,
    "reward_weights": [2],
    "scale_rewards": False,
    "warmup_ratio": 0.5,
    **dict.fromkeys(("bf16", "gradient_checkpointing", "activation_checkpointing"), False),
}


def reward(completions, **_):
    return list(map(len, completions))


def default(field):
    return field.default if field.default_factory is MISSING else field.default_factory()


def other_value(name):
    usual = default(FIELDS[name])
    if name in OTHER or isinstance(usual, bool):
        return OTHER.get(name, not usual)
    return "other" if isinstance(usual, str) else 2 * usual if usual and usual > 0 else 2


@pytest.fixture(scope="module")
def model(tiny_model):
    return get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model), LoraConfig(lora_dropout=0.1))


def test_the_defaults_are_trls(tmp_path):
    theirs = {field.name: default(field) for field in fields(trl.GRPOConfig)}
    assert len(theirs) > 180 and {name: default(FIELDS[name]) for name in theirs} == theirs
    for keys in (
        {},
        {"generation_batch_size": 32, "fp16": True},
        {"loss_type": "cispo", "scale_rewards": False},
    ):
        made = [library.GRPOConfig(str(tmp_path), use_cpu=True, **keys) for library in (redink.trl, trl)]
        assert {name for name in theirs if getattr(made[0], name) != getattr(made[1], name)} == {
            "pad_to_multiple_of"  # which TRL settles by the GPU
        }


def test_the_trainer_takes_trls_arguments_in_their_order():
    ours, theirs = (inspect.signature(kind).parameters.values() for kind in (GRPOTrainer, trl.GRPOTrainer))
    assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in theirs]


def test_no_argument_is_listed_twice_or_unknown():
    listed = [
        *support.TRANSLATED,
        *support.FOLLOWED,
        *(n for names in support.HARMLESS.values() for n in names),
    ]
    assert len(listed) == len(set(listed)) and set(listed) <= FIELDS.keys()


def test_a_translated_argument_changes_the_recipe(model, monkeypatch):
    def recipe(**keys):
        args = GRPOConfig(**{"beta": 0.1} | keys)
        args.use_cpu = keys.get("use_cpu", False)  # as on a machine with a GPU
        return translate(args, model, {"reward": reward}, 100)

    usual = recipe()
    assert [n for n in support.TRANSLATED - {"fp16"} if recipe(**{n: other_value(n)}) == usual] == []
    assert recipe(bf16=False, fp16=True) != recipe(bf16=False)


def test_a_followed_argument_is_read_by_us_or_by_the_parts_of_transformers_that_we_run():
    """What they then do is in test_trainer.py."""
    from transformers import integrations, trainer_callback, training_args

    files = [path for path in Path(support.__file__).parent.glob("*.py") if path.name != "config.py"]
    text = "".join(path.read_text() for path in files) + inspect.getsource(trainer_callback)
    text += inspect.getsource(integrations.TrackioCallback) + inspect.getsource(integrations.WandbCallback)
    read = set(re.findall(r"(?:args|state)\.(\w+)", text))
    assert support.FOLLOWED - read == {"tf32"} and "enable_tf32(" in inspect.getsource(training_args)


def test_a_harmless_argument_is_accepted_and_changes_nothing(model):
    args = GRPOConfig()
    usual, changed = translate(args, model, {"reward": reward}, 100), copy.copy(args)
    for name in HARMLESS:
        setattr(changed, name, other_value(name))
    support.refuse_unsupported(changed, GRPOConfig)
    assert translate(changed, model, {"reward": reward}, 100) == usual


def test_any_other_is_refused_by_name_and_the_manual_lists_it(request):
    page = (request.config.rootpath / "docs" / "trl.md").read_text()
    assert {"sync_ref_model", "top_entropy_quantile", "deepspeed"} < REFUSED
    for name in REFUSED:
        with pytest.raises(InputError, match=f"does not support {name},"):
            GRPOConfig(**{name: other_value(name)})
        assert f"`{name}`" in page


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"loss_type": "ppo"}, "loss_type='ppo'"),
        ({"optim": "adafactor"}, "optim='adafactor'"),
        ({"router_aux_loss_coef": 0.1}, "router_aux_loss_coef"),
        ({"accelerator_config": {"split_batches": True}}, "split_batches"),
        ({"generation_kwargs": {"num_beams": 2}}, "num_beams"),
        ({"max_completion_length": None}, "max_completion_length=None"),
        ({"steps_per_generation": 3, "gradient_accumulation_steps": 2}, "steps_per_generation=3"),
        ({"per_device_train_batch_size": 3}, "divisible by num_generations"),
        ({"generation_batch_size": 8, "steps_per_generation": 1}, "Keep one"),
        ({"reward_weights": [1, 2]}, "2 reward_weights for 1"),
        ({"eval_strategy": "steps"}, "no eval_dataset"),
        ({"per_device_train_batch_size": 16}, "has 1 rows"),
        ({"lr_scheduler_type": "cosine_with_min_lr"}, "min_lr"),
        ({"generation_kwargs": {"min_new_tokens": 2}}, "min_new_tokens"),
        ({"temperature": 0}, "for 'temperature'"),
        ({"learning_rate": -1}, "for 'learning_rate'"),
        ({"max_prompt_length": 1}, "Raise max_prompt_length, lower max_completion_length"),
    ],
)
def test_a_value_that_cannot_be_honoured_is_named(model, tmp_path, keys, words):
    with pytest.raises(InputError, match=words):
        GRPOTrainer(model, reward, GRPOConfig(str(tmp_path), **keys), ROWS).train()
    assert not list(tmp_path.glob("run-*"))


@pytest.mark.parametrize(
    "keys",
    [{"rollout_func": print}, {"optimizers": (1, None)}],
)
def test_so_is_an_argument_of_the_trainer(keys):
    with pytest.raises(InputError, match=f"does not support {next(iter(keys))}"):
        GRPOTrainer("never-loaded", reward, **keys)


def test_nothing_is_ignored_that_comes_by_another_way(model, tmp_path):
    args = GRPOConfig(str(tmp_path))
    trainer = GRPOTrainer(model, reward, args, [{"prompt": "Hi", "image": "a.png"}])
    with pytest.raises(InputError, match="`image` column"):
        trainer.train()
    for name in ("compute_loss", "_generate_and_score_completions", "_get_train_sampler"):
        with pytest.raises(InputError, match=name):
            type("Mine", (GRPOTrainer,), {name: print})
    for name, value in (("training_step", print), ("beta", 0.1), ("optimizer", 1), ("data_collator", print)):
        with pytest.raises(InputError, match=name):
            setattr(trainer, name, value)
    with pytest.raises(InputError, match="router_aux_loss_coef=0"):
        GRPOTrainer(save_tiny_model(tmp_path / "experts", "mixtral"), reward, args)
    with pytest.raises(InputError, match="Import that class"):
        GRPOTrainer(model, reward, trl.GRPOConfig(str(tmp_path), use_cpu=True))
    args.sync_ref_model = True
    with pytest.raises(InputError, match="sync_ref_model"):
        GRPOTrainer(model, reward, args)


def test_arguments_that_a_script_changes_afterwards_are_checked_again(model, tmp_path):
    def changed(name, value):
        trainer = GRPOTrainer(model, reward, GRPOConfig(str(tmp_path)), ROWS)
        setattr(trainer.args, name, value)
        return trainer.recipe

    assert changed("scale_rewards", True)["loss"]["options"]["scale_rewards"] == "group"
    for name, value in (("per_device_train_batch_size", 4), ("num_generations", 3)):
        with pytest.raises(InputError, match=name):
            changed(name, value)


def test_the_trainers_settings_read_as_trls_do(tiny_model, tmp_path):
    keys = {"output_dir": str(tmp_path), "use_cpu": True, "bf16": False, "epsilon": 0.3, "temperature": 0.5}
    ours, theirs = (
        library.GRPOTrainer(str(tiny_model), reward, library.GRPOConfig(**keys), Dataset.from_list(ROWS))
        for library in (redink.trl, trl)
    )
    names = {name for name in redink.trl.attributes._TRL_SETTINGS if hasattr(ours, name)}
    assert {"beta", "epsilon_low", "epsilon_high", "num_generations", "temperature"} < names
    assert {n: getattr(ours, n) for n in names} == {n: getattr(theirs, n) for n in names}
    assert ours.get_num_trainable_parameters() == theirs.get_num_trainable_parameters()
    with pytest.raises(AttributeError, match=r"no 'generation_config'\. docs"):
        ours.generation_config.temperature = 1


def test_a_subclass_is_parsed_from_the_command_line():
    @dataclass
    class Mine(GRPOConfig):
        benchmark: str = ""

    line = '--benchmark b --reward_weights 1 0.5 --scale_rewards none --generation_kwargs {"top_k":5}'
    [args] = HfArgumentParser(Mine).parse_args_into_dataclasses(line.split())
    assert (args.benchmark, args.reward_weights, args.generation_kwargs) == ("b", [1, 0.5], {"top_k": 5})
