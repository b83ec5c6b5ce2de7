"""GRPOTrainer as scripts use it."""

import json
import math
import signal
from pathlib import Path
from unittest import mock

import nbformat
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel
from steps import no_live_report  # noqa: F401
from tiny import save_tiny_model
from toy import PROMPTS, lines
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    EarlyStoppingCallback,
    TrainerCallback,
)

import redink.trl
from redink import InputError, RedinkError
from redink.trl import GRPOConfig, GRPOTrainer

# redink.train would read these columns as a Python task and its split.
ROWS = Dataset.from_list(
    [{"prompt": p, "tests": ["assert 0"], "split": "test", "id": 7} for p in PROMPTS[:5]]
)


def variety(completion_ids, **_):
    return [sum(ids) % 10 / 10 for ids in completion_ids]


@pytest.fixture
def make(tiny_model, tmp_path):
    def make(rewards=variety, *, model=tiny_model, lora=None, rows=ROWS, callbacks=(), **keys):
        usual = {"num_generations": 4, "max_completion_length": 4, "learning_rate": 0.01, "logging_steps": 1}
        args = GRPOConfig(**{"output_dir": str(tmp_path / "out")} | usual | keys)
        peft_config = None if lora is False else LoraConfig(r=2, target_modules="all-linear", **lora or {})
        return GRPOTrainer(
            model, rewards, args, rows, ROWS, callbacks=list(callbacks), peft_config=peft_config
        )

    return make


def weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def logged(trainer, name):
    return [line[name] for line in trainer.state.log_history if name in line]


class At(TrainerCallback):
    def __init__(self, step, action):
        self._step, self._action = step, action

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self._step:
            self._action(control)


class Events(TrainerCallback):
    def __init__(self):
        self.seen = []
        for name in (name for name in vars(TrainerCallback) if name.startswith("on_")):
            setattr(self, name, lambda args, state, *_, name=name, **__: self._see(name, state))

    def _see(self, name, state):
        if name not in ("on_substep_end", "on_prediction_step"):
            self.seen.append((name, state.global_step, state.epoch, state.max_steps))


def test_callbacks_and_folders_follow_trls_order(make, tiny_model, tmp_path):
    import trl

    keys = {
        **{"num_train_epochs": 1.5, "num_iterations": 2, "logging_steps": 0.5, "save_steps": 4},
        **{
            "eval_strategy": "epoch",
            "eval_on_start": True,
            "logging_first_step": True,
            "save_total_limit": 1,
        },
    }
    ours, theirs = Events(), Events()
    trainer = make(callbacks=[ours], **keys)
    result = trainer.train()
    keys |= {"num_generations": 4, "max_completion_length": 2, "use_cpu": True, "bf16": False}
    args = trl.GRPOConfig(str(tmp_path / "trl"), **keys)
    other = trl.GRPOTrainer(str(tiny_model), variety, args, ROWS, ROWS, callbacks=[theirs])
    other.train()
    assert ours.seen == theirs.seen and result.global_step == 6
    assert [path.name for path in tmp_path.glob("*/checkpoint-*")] == ["checkpoint-6"] * 2
    extra = {"clip_ratio/low_min", "clip_ratio/high_max", "num_tokens", "steps_per_second", "total_flos"}
    names = [{name for line in own.state.log_history for name in line} for own in (trainer, other)]
    assert {name.removeprefix("eval_") for name in names[0] ^ names[1]} <= extra
    assert len(lines(trainer.run / "metrics.jsonl")) == 6


def test_rewards_get_the_rows_columns_and_may_log(make):
    calls = []

    def spy(prompts, completions, tests, split, id, trainer_state, log_metric):
        calls.append((prompts, tests, split, id, trainer_state))
        log_metric("mine", len(calls))
        return [math.nan] * len(prompts)

    trainer = make([variety, spy], max_steps=2, logging_steps=2, shuffle_dataset=False, reward_weights=[1, 0])
    trainer.train()
    assert calls[1] == (
        [PROMPTS[2]] * 4 + [PROMPTS[3]] * 4,
        [["assert 0"]] * 8,
        ["test"] * 8,
        [7] * 8,
        trainer.state,
    )
    assert logged(trainer, "mine") == [1.5] and logged(trainer, "reward") == logged(
        trainer, "rewards/variety/mean"
    )


def test_a_reward_that_raises_on_a_completion_ranks_it_last_and_one_that_always_does_stops_the_run(make):
    trainer = make(lambda completion_ids: [1 / (sum(ids) % 3) for ids in completion_ids], max_steps=1)
    trainer.train()
    episodes = lines(trainer.run / "episodes/step-000001.jsonl")
    broken = [episode for episode in episodes if episode["score"] is None]
    assert broken and all(episode["advantages"][0] < 0 for episode in broken)
    with pytest.raises(RedinkError, match="'answer'"):
        make(lambda completions, answer: answer, max_steps=1).train()


def test_a_reward_model_scores_the_prompt_with_the_completion(make, tiny_model, tmp_path):
    judge = AutoModelForSequenceClassification.from_pretrained(tiny_model, num_labels=1)
    judge.save_pretrained(tmp_path / "judge")
    (tokenizer := AutoTokenizer.from_pretrained(tiny_model)).save_pretrained(tmp_path / "judge")
    rows = [{"prompt": [{"role": "user", "content": text}]} for text in PROMPTS]
    expected = []

    def by_hand(prompts, completions):
        for prompt, completion in zip(prompts, completions, strict=True):
            ids = tokenizer.apply_chat_template(prompt + completion, return_tensors="pt")
            expected.append(judge(**ids).logits.item())
        return expected

    trainer = make([str(tmp_path / "judge"), by_hand], rows=rows, max_steps=1)
    trainer.train()
    scores = [episode["rewards"]["judge"] for episode in lines(trainer.run / "episodes/step-000001.jsonl")]
    assert scores == pytest.approx(expected, abs=1e-5) and len(set(scores)) > 1


@pytest.mark.parametrize("lora", [{"lora_dropout": 0.1}, False])
def test_a_run_resumes_exactly_from_any_checkpoint(make, tmp_path, lora):
    keys = {"lora": lora, "max_steps": 3, "save_steps": 1, "beta": 0.1}
    whole = make(**keys)
    whole.train()
    again = make(**keys)
    again.train(resume_from_checkpoint=tmp_path / "out/checkpoint-1")
    assert torch.equal(weights(again.model), weights(whole.model)) and again.run == whole.run.resolve()
    assert logged(again, "reward") == logged(whole, "reward")

    stop = At(2, lambda control: signal.raise_signal(signal.SIGINT))
    broken = make(**keys | {"save_steps": 100}, callbacks=[stop], output_dir=str(tmp_path / "broken"))
    with pytest.raises(KeyboardInterrupt):
        broken.train()
    broken.remove_callback(stop)
    assert broken.train(resume_from_checkpoint=True).global_step == 3
    assert torch.equal(weights(broken.model), weights(whole.model))


@pytest.mark.parametrize("lora", [None, False])
def test_a_second_train_goes_on_and_resumes_in_a_new_trainer(make, tmp_path, capsys, lora):
    def fail(control):
        raise ZeroDivisionError

    trainer = make(lora=lora, max_steps=2)
    trainer.train()
    first = weights(trainer.model)
    trainer.reward_funcs = [lambda completion_ids: [score + 5 for score in variety(completion_ids)]]
    trainer.add_callback(At(1, fail))
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    checkpoint = str(tmp_path / "out/checkpoint-1")
    assert f"Continue with: trainer.train(resume_from_checkpoint={checkpoint!r})" in capsys.readouterr().err
    assert trainer.run.name == "run-2" and lines(trainer.run / "metrics.jsonl")[0]["reward"] >= 5
    assert not torch.equal(weights(trainer.model), first)

    again = make(trainer.reward_funcs, lora=lora, max_steps=2)
    trainer.pop_callback(At)
    for own in (again, trainer):
        own.train(checkpoint)
    assert torch.equal(weights(again.model), weights(trainer.model))
    if lora is None:
        with pytest.raises(InputError, match="lora_alpha"):
            make(trainer.reward_funcs, lora={"lora_alpha": 1}, max_steps=2).train(checkpoint)
        assert again.train(True).global_step == 2  # the refusal has not cost the later checkpoint


def test_all_weights_train_in_the_users_model_with_no_copy(make, tiny_model):
    model, places = AutoModelForCausalLM.from_pretrained(tiny_model), []

    def look(_):
        groups = trainer.optimizer.param_groups
        places.extend(weight.data_ptr() for group in groups for weight in group["params"])
        assert trainer._flow.trainer._policy._copy is None

    trainer = make(model=model, lora=False, max_steps=1, callbacks=[At(1, look)])
    trainer.train()
    assert sorted(places) == sorted(weight.data_ptr() for weight in model.parameters())
    assert "kl" not in lines(trainer.run / "metrics.jsonl")[0]


def test_a_turn_opens_after_the_assistants_and_generate_stops_where_it_ends(tiny_model, tmp_path):
    import trl

    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|end|>"]})
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    asked = [{"role": "user", "content": "a"}]
    rows = Dataset.from_list([{"prompt": asked}, {"prompt": [*asked, {"role": "assistant", "content": "b"}]}])
    keys = {"num_generations": 4, "max_completion_length": 1, "max_steps": 1, "logging_steps": 1}
    keys |= {"output_dir": str(tmp_path), "use_cpu": True, "bf16": False}

    def run(library, *, resize=True):
        model = AutoModelForCausalLM.from_pretrained(tiny_model)
        model.resize_token_embeddings(len(tokenizer) if resize else None, mean_resizing=False)
        reward = lambda completions, **_: [len(message["content"]) for [message] in completions]  # noqa: E731
        trainer = library.GRPOTrainer(model, reward, library.GRPOConfig(**keys), rows, None, tokenizer)
        trainer.train()
        return logged(trainer, "num_tokens")[0], set(model.generation_config.eos_token_id)

    assert run(redink.trl) == run(trl)
    with pytest.raises(InputError, match="resize_token_embeddings"):
        run(redink.trl, resize=False)


def test_a_mixin_or_a_subclass_cannot_change_trls_loop_unseen(tiny_model, tmp_path):
    with pytest.raises(InputError, match="compute_loss"):
        type("Own", (type("Mixin", (), {"compute_loss": print}), GRPOTrainer), {})
    trainer = type("Own", (GRPOTrainer,), {})(tiny_model, variety, GRPOConfig(str(tmp_path)), ROWS)
    with pytest.raises(InputError, match=r"trainer\.beta"):
        trainer.beta = 0.1


def test_a_subclass_adds_to_every_checkpoint(tiny_model, tmp_path):
    class Own(GRPOTrainer):
        def save_model(self, output_dir=None, _internal_call=False):
            super().save_model(output_dir, _internal_call)
            Path(output_dir, "mine.txt").touch()

    args = GRPOConfig(str(tmp_path), max_steps=1, max_completion_length=2)
    Own(tiny_model, variety, args, ROWS).train(None, trial=None, ignore_keys_for_eval=None)
    assert {"mine.txt", "model.safetensors"} < {path.name for path in (tmp_path / "checkpoint-1").iterdir()}


def test_a_callback_cannot_change_the_update_unseen(make):
    changes = {
        "optimizer's lr": lambda _: trainer.optimizer.param_groups[0].update(lr=0.0),
        "max_grad_norm": lambda _: setattr(trainer.args, "max_grad_norm", 0.1),
    }
    for words, change in changes.items():
        trainer = make(max_steps=2, callbacks=[At(1, change)])
        with pytest.raises(InputError, match=words):
            trainer.train()
        assert trainer.state.global_step == 1


def test_generation_kwargs_may_name_the_tokens_that_end_a_completion(make, tiny_model):
    plain = {"eos_token_id": 1, "bos_token_id": 0, "min_new_tokens": 0, "bad_words_ids": None}
    assert make(generation_kwargs=plain, max_steps=1).train().global_step == 1
    trainer = make(generation_kwargs={"eos_token_id": list(range(1, 200))}, max_steps=1)
    for call in (trainer.train, trainer.evaluate):
        with pytest.raises(InputError, match=r"end at \[1\]"):
            call()
    trainer.model.generation_config.eos_token_id = list(range(1, 200))  # as the message advises
    trainer.train()
    written = [episode["tokens"] for episode in lines(trainer.run / "episodes/step-000001.jsonl")]
    assert not any(0 < token < 200 for tokens in written for token in tokens[:-1])


def test_a_reward_that_gives_no_list_and_rows_that_are_splits_are_explained(make):
    with pytest.raises(RedinkError, match="did not return a list of"):
        make(lambda completions: 0, max_steps=1).train()
    with pytest.raises(InputError, match=r"one split.*'train'"):
        make(rows={"train": ROWS}).train()


def test_a_folder_that_cannot_be_resumed_is_explained(make, tiny_model):
    for place, words in ((True, "no checkpoint to resume"), (tiny_model, "not a whole checkpoint")):
        with pytest.raises(InputError, match=words):
            make().train(place)


def test_a_callback_stops_saves_and_evaluates_and_the_model_is_saved(make, tiny_model, tmp_path):
    def act(control):
        control.should_training_stop = control.should_save = control.should_evaluate = True

    trainer = make(callbacks=[At(2, act)], max_steps=9, beta=0.5, num_generations_eval=2)
    assert trainer.train().global_step == 2 and (tmp_path / "out/checkpoint-2/trainer_state.json").is_file()
    after = trainer.evaluate()
    assert after["eval_kl"] > 0
    for name in ("eval_reward", "eval_loss", "eval_kl"):  # the KL is still measured from the start
        assert logged(trainer, name) == pytest.approx([after[name]] * 2, abs=1e-6)
    assert set(trainer.evaluate({"a": ROWS.take(1)})) == {name.replace("eval_", "eval_a_") for name in after}

    trainer.save_model()
    saved = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_model), tmp_path / "out")
    assert torch.equal(weights(saved), weights(trainer.model))
    assert not torch.equal(weights(saved), weights(make().model))
    with mock.patch("huggingface_hub.HfApi", autospec=True) as hub:
        sent = []
        hub.return_value.upload_folder.side_effect = lambda folder_path, **_: sent.extend(
            Path(folder_path).iterdir()
        )
        trainer.push_to_hub(tags=["mine"])
    assert {"adapter_model.safetensors", "README.md"} < {path.name for path in sent}
    assert not any(path.name.startswith(("run-", "checkpoint-")) for path in sent)


@pytest.mark.parametrize("lora", [None, False])
def test_early_stopping_ends_with_the_best_model(make, tmp_path, lora):
    def falling(completion_ids, trainer_state):
        return [score / 100 - trainer_state.global_step for score in variety(completion_ids)]

    kept = []
    trainer = make(
        falling,
        lora=lora,
        callbacks=[EarlyStoppingCallback(2), At(1, lambda _: kept.append(weights(trainer.model)))],
        **{"eval_strategy": "steps", "save_steps": 1, "save_total_limit": 2, "max_steps": 9},
        **{"load_best_model_at_end": True, "metric_for_best_model": "reward"},
    )
    assert trainer.train().global_step == 3 and torch.equal(weights(trainer.model), kept[0])
    assert sorted(path.name for path in tmp_path.glob("out/checkpoint-*")) == ["checkpoint-1", "checkpoint-3"]


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_dropout_is_on_in_the_update_unless_it_is_disabled(make, tmp_path, architecture):
    model = save_tiny_model(tmp_path / "model", architecture)
    lora = {"lora_dropout": 0.5} if architecture == "llama" else False
    runs = [make(model=model, lora=lora, max_steps=1, disable_dropout=off) for off in (False, True)]
    for trainer in runs:
        trainer.train()
    assert runs[0].run != runs[1].run and logged(runs[0], "reward") == logged(runs[1], "reward")
    assert logged(runs[0], "grad_norm") != pytest.approx(logged(runs[1], "grad_norm"), rel=0.01)
    assert logged(runs[0], "clip_ratio/region_mean") == [0]


def test_an_endless_stream_trains_and_reports_to_tensorboard(make, tmp_path):
    def stream():
        while True:
            yield from ROWS

    trainer = make(rows=stream(), max_steps=2, report_to="tensorboard", min_p=1.0)
    assert trainer.train().global_step == 2 and list(tmp_path.glob("out/runs/*/events.*"))
    assert logged(trainer, "frac_reward_zero_std") == [1, 1]  # min_p=1 keeps only the likeliest token


def test_the_repetition_penalty_is_transformers_own(make, tiny_model):
    trainer = make(max_steps=1, top_k=1, repetition_penalty=5.0, max_completion_length=40)
    trainer.train()
    episode = lines(trainer.run / "episodes/step-000001.jsonl")[0]
    prompt = trainer.processing_class(episode["prompt"], return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    plain, penalized = (
        model.generate(prompt, max_new_tokens=40, repetition_penalty=penalty)[0, prompt.shape[1] :].tolist()
        for penalty in (1.0, 5.0)
    )
    assert episode["tokens"] == penalized != plain


def test_the_notebook_runs(request, tiny_model, tmp_path, monkeypatch):
    notebook = nbformat.read(request.config.rootpath / "examples" / "coming_from_trl.ipynb", as_version=4)
    nbformat.validate(notebook)
    monkeypatch.chdir(tmp_path)
    names = {}
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        exec(cell.source, names)  # in this process, where a kernel would first import torch again
        if "parameters" in cell.metadata.get("tags", ()):
            names |= {"MODEL": str(tiny_model), "STEPS": 2, "HELD_OUT": 4}
    assert names["trainer"].state.global_step == 2 and "eval_rewards/correct/mean" in names["after"]
    assert (tmp_path / "sums/adapter_model.safetensors").is_file()
    assert json.loads((names["result"].path / "summary.json").read_text())["after"]["n"] == 4


def test_the_manuals_script_runs(request, tiny_model, tmp_path, monkeypatch):
    page = (request.config.rootpath / "docs" / "trl.md").read_text()
    script = page.split("```python\n")[1].split("```")[0]
    monkeypatch.chdir(tmp_path)
    exec(script.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny_model)), {})
    assert not torch.equal(*(weights(AutoModelForCausalLM.from_pretrained(p)) for p in ("out", tiny_model)))
