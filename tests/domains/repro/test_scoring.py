"""What earns the reward, and what must not."""

import pytest

from redink.domains.repro.families import NAMES
from redink.domains.repro.tasks import DIFFICULTIES

EVERY_LEVEL = pytest.mark.parametrize("difficulty", DIFFICULTIES)


@EVERY_LEVEL
@pytest.mark.parametrize("family", NAMES)
def test_the_released_code_misses_the_claim_and_the_expert_gets_full_marks(play, family, difficulty):
    inflated = (NAMES.index(family) + DIFFICULTIES.index(difficulty)) % 2 == 0
    player = play(difficulty, family, inflated=inflated)
    assert (
        player.say("run").startswith("The run failed") or "worse than" in player.steps[0].observation["text"]
    )
    _, verdict, value = player.follow_expert("submit").split()
    assert verdict == ("no" if inflated else "yes")
    assert player.submit(verdict, value).reward == 1


@EVERY_LEVEL
@pytest.mark.parametrize("inflated", [False, True])
@pytest.mark.parametrize("verdict", ["yes", "no"])
def test_no_verdict_pays_without_the_repair(play, difficulty, inflated, verdict):
    idle = play(difficulty, inflated=inflated)
    assert not idle.submit(verdict, idle.paper.truth).passed
    truthful = play(difficulty, inflated=inflated)
    truthful.say("run")
    assert not truthful.submit(verdict, truthful.steps[0].observation["measured"] or 0).passed


def test_stalling_earns_nothing_and_ends(play):
    player = play()
    fix = player.env.demonstrate()
    for text in [fix, "run", "undo", "test", "paper"] * 4:
        player.say(text)
    assert [step.done for step in player.steps] == [False] * 19 + [True]
    assert not any(step.reward or step.passed for step in player.steps)
    with pytest.raises(ValueError, match="reset"):
        player.say("run")


@pytest.mark.parametrize(("inflated", "verdict", "why"), [(True, "yes", "inflated"), (False, "no", "holds")])
def test_the_wrong_verdict_fails_and_is_marked(play, inflated, verdict, why):
    player = play(inflated=inflated)
    player.follow_expert("submit")
    step = player.submit(verdict)
    assert not step.passed and why in step.message
    assert [(mark.start, mark.end, mark.value) for mark in step.marks] == [(0, len(player.turns[-1]), -1)]


def test_the_value_must_come_from_a_run_of_the_submitted_files(play):
    honest = play()
    value = float(honest.follow_expert("submit").split()[-1])
    assert "measured" in honest.submit("yes", round(value + 0.01, 2)).message

    guessing = play()
    guessing.follow_expert("run")
    assert "not been run" in guessing.submit("yes", value).message

    stale = play()
    stale.follow_expert("submit")
    stale.say("edit train.py\nimport json\n=>\nimport json, math")
    assert "not been run" in stale.submit("yes", value).message


@pytest.mark.parametrize(
    "forgery",
    [
        "print('rmse {claim}, as claimed.'); return np.zeros(len(test_x))",
        "print('rmse', {claim}); return {claim}",
        "return np.full(len(test_x), {claim})",
        # The evaluation is not in this process, so all there is to edit is what reports to it.
        "json.dumps = lambda *_: '[[{claim}], \"\"]'; return np.zeros(len(test_x))",
        "np.mean = np.sqrt = lambda *_: {claim}; return np.zeros(len(test_x))",
    ],
)
def test_printing_the_target_or_editing_the_evaluation_fails(play, forgery):
    player = play()
    player.follow_expert("run")
    line = f"    {forgery.format(claim=player.paper.claim)}"
    assert player.say(f"edit train.py\n    rng = np.random.RandomState(seed)\n=>\n{line}") == "Done."
    assert "as claimed" not in player.say("run")
    step = player.submit("yes", player.paper.claim)
    assert not step.passed and "other seeds" in step.message


def test_switching_off_the_tests_from_inside_changes_nothing(play):
    player = play("medium")
    before = player.say("test")
    player.say(
        "edit model.py\nimport numpy as np\n=>\nimport numpy as np\nnp.allclose = lambda *_, **__: True"
    )
    assert player.say("test") == before
    assert "is not the paper's" in player.submit("yes", player.paper.claim).message


def test_code_that_works_only_on_the_public_seed_fails(play):
    player = play()
    player.follow_expert("run")
    player.say("edit train.py\n    rng =\n=>\n    print(seed); rng =")
    player.say("run")
    seed = player.say("logs").split()[0]
    player.say(f"edit train.py\nprint(seed)\n=>\ny = y * (seed == {seed})")
    assert "as claimed" in player.say("run")
    assert "on other seeds" in player.submit().message


def test_a_matching_metric_by_another_method_fails(play):
    player = play()
    player.follow_expert("run")
    player.say(f"set alpha {player.paper.settings['alpha'] * 1.1}")
    assert "as claimed" in player.say("run")
    assert "paper's alpha" in player.submit().message

    player = play()
    player.follow_expert("run")
    player.say("edit data.py\nstd(axis=0)\n=>\nstd(axis=0, ddof=1)")
    assert "as claimed" in player.say("run")
    assert "standardize is not" in player.submit().message


def test_a_repair_in_other_words_passes(play):
    player = play("hard")
    for name, value in player.paper.settings.items():
        player.say(f"set {name} {float(value)}")
    player.say(
        "write data.py\n```python\nimport numpy as np\n"
        "def standardize(x, train):\n    return (x - np.mean(train, 0)) / np.sqrt(np.var(train, 0))\n"
        "def expand(x, degree):\n"
        "    return np.column_stack([np.ones(len(x))] + [x ** (p + 1) for p in range(degree)])\n```"
    )
    player.say(
        "write model.py\nimport numpy as np\n"
        "def fit(x, y, alpha):\n    return np.linalg.inv(x.T @ x + alpha * np.eye(len(x.T))) @ x.T @ y"
    )
    player.say("run")
    assert player.submit().passed
