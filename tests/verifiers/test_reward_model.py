import pytest
import toy
from classifiers import save_classifier
from commands import redink, write

from redink import train
from redink.model.classifier import Classifier

CODE = "def f():\n    return 1"


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    return save_classifier(tmp_path_factory.mktemp("judge"), "bert")


@pytest.fixture
def files(tmp_path):
    tasks = write(tmp_path / "tasks.jsonl", {"id": "f", "prompt": "Write f.", "tests": ["assert f() == 1"]})
    return tasks, write(tmp_path / "answers.jsonl", {"task_id": "f", "response": CODE})


@pytest.mark.parametrize(
    ("reads", "exchange"),
    [("dialogue", ("Write f.", CODE)), ("text", (None, "Write f." + CODE)), ("answer", (None, CODE))],
)
def test_it_mixes_with_a_verifier_which_alone_decides_passed(files, judge, reads, exchange):
    reward = f"rewards.reward_model={{weight: 0.1, model: {judge}, reads: {reads}}}"
    [graded] = redink("grade", *files, "--json", reward).records
    assert graded["passed"] is True
    assert graded["score"] == pytest.approx(1 + 0.1 * Classifier(judge).score([exchange])[0])


def test_bad_options_are_explained(files, tmp_path):
    moods = save_classifier(tmp_path / "moods", "bert", id2label={0: "sad", 1: "glad"})
    for reward, message in {
        "0.1": "Set rewards.reward_model.model to",
        "{model: runs/nowhere}": "rewards.reward_model: There is no model folder runs/nowhere",
        f"{{model: {moods}}}": "has 2 labels",
        f"{{model: {moods}, lable: glad}}": "Did you mean 'label'?",
    }.items():
        outcome = redink("grade", *files, f"rewards.reward_model={reward}")
        assert outcome.code == 2 and message in " ".join(outcome.err.split())


def test_the_rlhf_recipe_trains_on_lines_of_text_and_drops_long_ones(tmp_path, tiny_model, judge, capsys):
    (tmp_path / "prompts.txt").write_text("\n".join([*toy.PROMPTS, "", "long " * 200]), encoding="utf-8")
    small = ["steps=1", "rollout.prompts=8", "rollout.max_tokens=6", "update.epochs=1", "eval=null"]
    reward = {"reward_model": {"model": judge}}
    run = train(
        "rlhf", small, model=tiny_model, data=tmp_path / "prompts.txt", rewards=reward, out=tmp_path / "run"
    )
    assert "Dropped 1 training task for being over 512 tokens" in " ".join(capsys.readouterr().err.split())
    episodes = toy.lines(run.path / "episodes" / "step-000001.jsonl")
    expected = Classifier(judge).score([(episode["prompt"], episode["response"]) for episode in episodes])
    assert [episode["score"] for episode in episodes] == pytest.approx(expected, abs=1e-5)
    assert {episode["prompt"] for episode in episodes} == set(toy.PROMPTS)
