"""A new objective is one file, and a step computes what it declares."""

import inspect
import subprocess
import sys
from importlib import invalidate_caches
from pathlib import Path

import pytest
import torch
from classifiers import pair_recipe
from commands import redink as command
from steps import no_live_report  # noqa: F401
from tiny import save_tiny_model
from toy import disturb, lines, make_policy, recipe, untimed_metrics, write_tasks
from transformers import AutoModelForCausalLM, AutoTokenizer

import redink
from redink import InputError, RedinkError
from redink.config import with_defaults
from redink.learn.optimizer import Optimizer
from redink.model.policy import Policy
from redink.objectives import algorithms, losses
from redink.recipes import load_recipe
from redink.rollout.episode import Episode

DISTILLATION = f"{Path(__file__).parents[2]}/examples/distillation.py:DISTILLATION"
HEAD = "from redink.objectives import Objective, losses\n"
REINFORCE = """
def loss(batch, settings):
    return {"loss": -settings.options["gain"] * batch.advantages * batch.logprobs, "raw": batch.advantages}

OBJECTIVE = Objective(
    loss=loss,
    advantage=lambda scores: scores,
    options={"gain": 2.0},
    defaults={"kl.coef": 0.0, "rollout.group": 1},
)
"""


def objective_file(folder, source):
    (folder / "mine.py").write_text(HEAD + source)
    return f"{folder}/mine.py:OBJECTIVE"


@pytest.mark.parametrize("way", ["file", "package", "entry point"])
def test_a_new_objective_trains_by_its_name(tiny_model, tmp_path, monkeypatch, way):
    name = objective_file(tmp_path, REINFORCE)
    if way == "package":
        (tmp_path / "mine.py").rename(tmp_path / "plain_reinforce.py")
        monkeypatch.setattr(algorithms, "__path__", [*algorithms.__path__, str(tmp_path)])
        name = "plain-reinforce"
    if way == "entry point":
        (tmp_path / "mine.py").rename(tmp_path / "installed_objective.py")
        (info := tmp_path / "mine-1.0.dist-info").mkdir()
        (info / "METADATA").write_text("Name: mine\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text("[redink.objectives]\nmine = installed_objective:OBJECTIVE\n")
        monkeypatch.syspath_prepend(tmp_path)
        name = "mine"
    invalidate_caches()
    keys = recipe(tiny_model, tmp_path, algorithm=name, steps=1, rollout={"prompts": 3, "max_tokens": 4})
    (line,) = untimed_metrics(run := redink.train(keys).path)
    episodes = lines(run / "episodes/step-000001.jsonl")
    assert len(episodes) == 3 and line["kl_coef"] == 0
    assert all(e["advantages"] == pytest.approx([e["score"]] * len(e["tokens"]), abs=1e-4) for e in episodes)
    advantages = torch.tensor([value for episode in episodes for value in episode["advantages"]])
    assert line["raw"] == pytest.approx(float(advantages.mean()), abs=1e-4)
    (halved,) = untimed_metrics(redink.train(keys, ["loss.options.gain=1"], out=tmp_path / "halved").path)
    assert halved["grad_norm"] == pytest.approx(line["grad_norm"] / 2) != 0


def test_prepare_gets_the_old_logprobs_that_it_needs_in_a_step_of_one_update(tiny_model, tmp_path):
    source = """
OBJECTIVE = Objective(
    loss=lambda batch, _: {"loss": batch.logprobs, "gap": (batch.advantages - batch.logprobs).abs()},
    prepare=lambda batch, _: {"advantages": batch.old_logprobs},
    needs=["old_logprobs"],
)
"""
    keys = recipe(tiny_model, tmp_path, algorithm=objective_file(tmp_path, source), steps=1)
    (line,) = untimed_metrics(redink.train(keys).path)
    assert line["gap"] < 1e-5


def test_its_run_resumes_exactly_and_is_read_without_running_its_file(tiny_model, tmp_path, monkeypatch):
    source = """
def loss(batch, settings):
    return losses.bradley_terry(batch.mean_by_sequence(batch.logprobs))

OBJECTIVE = Objective(loss=loss, trainer="preference", defaults={"rollout.prompts": 2})
"""
    objective_file(tmp_path, source)
    monkeypatch.chdir(tmp_path)
    keys = pair_recipe(tiny_model, tmp_path, "mine.py:OBJECTIVE", steps=2, eval=None)
    whole, half = redink.train(keys).path, redink.train(keys, steps=1, out=tmp_path / "half").path
    monkeypatch.chdir(tiny_model)
    assert untimed_metrics(redink.train(resume=half, steps=2).path) == untimed_metrics(whole)

    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert load_recipe(whole / "config.yaml").trainer == "preference"
    assert command("report", whole).code == command("export", whole, tmp_path / "exported").code == 0
    assert not (tmp_path / "ran").exists()


def test_a_teacher_scores_the_sampled_tokens_and_the_policy_moves_towards_it(tiny_model, tmp_path):
    disturb(make_policy(tiny_model, "lora=null"), 0.1).save(teacher := tmp_path / "teacher")
    keys = recipe(tiny_model, tmp_path, algorithm=DISTILLATION, teacher={"model": teacher}, steps=12)
    overrides = ["rollout.max_tokens=1", "rollout.group=32", "prompt.chat=false"]
    run = redink.train(keys | {"rewards": {"tie": lambda task, answer: 0}}, overrides).path

    tokenizer, gaps = AutoTokenizer.from_pretrained(tiny_model), []
    models = [AutoModelForCausalLM.from_pretrained(place) for place in (tiny_model, teacher)]
    for episode in lines(run / "episodes/step-000001.jsonl"):
        prompt = tokenizer(episode["prompt"], return_tensors="pt").input_ids
        ours, theirs = (m(prompt).logits[0, -1].log_softmax(-1)[episode["tokens"][0]].item() for m in models)
        gaps.append(ours - theirs)
    distances = [line["kl_teacher"] for line in untimed_metrics(run)]
    assert distances[0] == pytest.approx(sum(gaps) / len(gaps), abs=1e-4)
    assert sum(distances[-3:]) < sum(distances[:3])  # three steps cover the six prompts


def test_supervised_training_gets_a_teacher_and_a_reference_too(tiny_model, tmp_path):
    source = """
def loss(batch, settings):
    return {"loss": -batch.logprobs, "teacher": -batch.teacher, "reference": -batch.reference}

OBJECTIVE = Objective(loss=loss, trainer="supervised", needs=["teacher", "reference"])
"""
    data, name = write_tasks(tmp_path / "taught.jsonl", completion="Hi"), objective_file(tmp_path, source)
    keys = recipe(tiny_model, tmp_path, algorithm=name, data=data, teacher={"model": tiny_model})
    first, second = untimed_metrics(redink.train(keys, ["rollout.prompts=6"]).path)
    for name in ("teacher", "reference"):  # both are the starting model
        assert first[name] == pytest.approx(first["loss"]) == pytest.approx(second[name])
    assert second["loss"] < first["loss"] - 0.01


def test_a_teacher_that_cannot_score_the_tokens_is_refused(tiny_model, tmp_path):
    short = save_tiny_model(tmp_path / "short", max_position_embeddings=8)
    keys = recipe(tiny_model, tmp_path, algorithm=DISTILLATION, teacher={"model": short})
    with pytest.raises(RedinkError, match="the teacher's context 8"):
        redink.train(keys)
    tokenizer = AutoTokenizer.from_pretrained(short)
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(short)
    with pytest.raises(InputError, match="another vocabulary"):
        redink.train(keys)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("algorithm=gpro", "no algorithm 'gpro'. Did you mean 'grpo'"),
        ("algorithm=absent.py:X", "absent.py raised FileNotFoundError"),
        (f"algorithm={DISTILLATION}X", "has no Objective named 'DISTILLATIONX'"),
        (f"algorithm={DISTILLATION}", "set teacher.model"),
        ("teacher.model=m", "grpo has no use for a teacher"),
        ("loss.options.gain=1", "grpo has no loss.options.gain"),
    ],
)
def test_a_recipe_that_does_not_fit_its_objective_is_refused(overrides, words):
    with pytest.raises(InputError, match=words):
        with_defaults(load_recipe({"model": "m", "data": "d"}, [overrides]))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("loss=print, trainer='supervised', needs=['values']", "needs 'values', and the supervised trainer"),
        ("loss=print, defaults={'kl.coeff': 0}", "a default for 'kl.coeff'"),
        (
            "loss=lambda b, s: {'loss': b.logprobs - b.teacher}",
            "reads batch.teacher, which this step has not",
        ),
        ("loss=lambda b, s: {'loss': b.logprobs.mean()}", "'loss' is a tensor of"),
        ("loss=lambda b, s: -b.logprobs", "must return a dict"),
        ("loss=lambda b, s: {'loss': b.old_logprobs}", "has no gradient"),
    ],
)
def test_a_faulty_objective_is_explained(tiny_model, tmp_path, arguments, words):
    name = objective_file(tmp_path, f"OBJECTIVE = Objective({arguments})")
    with pytest.raises(RedinkError, match=words):
        redink.train(recipe(tiny_model, tmp_path, algorithm=name))


def test_reading_a_recipe_imports_no_torch():
    names = [path.stem.replace("_", "-") for path in Path(algorithms.__path__[0]).glob("[!_]*.py")]
    script = (
        "import sys; from redink.recipes import load_recipe\n"
        f"for name in {names}:\n"
        "    load_recipe('quickstart', algorithm=name, teacher='self' if name == 'distill' else None)\n"
        "sys.exit('torch' in sys.modules)"
    )
    assert len(names) >= 6 and subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize(
    ("overrides", "without_gradient"),
    [("kl.coef=0.1", 1), ("kl.coef=0", 1), ("algorithm=rloo", 2), ("algorithm=ppo", 2)],
)
def test_a_step_makes_no_pass_that_it_can_do_without(
    tiny_model, tmp_path, monkeypatch, overrides, without_gradient
):
    """The reference's, and the old log-probs' only if the first update cannot give them."""
    passes, scorer = [], type(make_policy(tiny_model)._scorer)
    score = scorer.score

    def counted(self, sequences, *arguments, **options):
        if isinstance(sequences[0], Episode):  # and no probe of the model
            passes.append(torch.is_grad_enabled())
        return score(self, sequences, *arguments, **options)

    monkeypatch.setattr(scorer, "score", counted)
    redink.train(recipe(tiny_model, tmp_path, steps=1), [overrides])
    assert (passes.count(False), passes.count(True)) == (without_gradient, 1 + ("ppo" in overrides))


def test_the_loss_and_the_optimizer_lie_at_most_six_frames_below_the_loop(tiny_model, tmp_path):
    watched = {losses.clipped_surrogate, losses.kl_loss, Optimizer.step, Policy.score}
    depths = {function.__code__: [] for function in watched}

    def profile(frame, event, _):
        if event == "call" and frame.f_code in depths:
            names = [caller.frame.f_code.co_qualname for caller in inspect.getouterframes(frame, 0)]
            if "RLTrainer.step" in names:
                depths[frame.f_code].append(names.index("Loop.run"))

    sys.setprofile(profile)
    try:
        redink.train(recipe(tiny_model, tmp_path, steps=1))
    finally:
        sys.setprofile(None)
    assert all(found and max(found) <= 6 for found in depths.values()), depths
