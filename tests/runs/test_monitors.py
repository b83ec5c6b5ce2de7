import pytest
from toy import held_out, letters, lines, recipe

import redink
from redink import RedinkError, Verdict
from redink.config import MonitorsConfig
from redink.runs.monitors import Monitors

HEALTHY = {"reward": 0.5, "pass_rate": 0.3, "entropy": 0.8, "length": 50, "kl_sequence": 3, "truncated": 0.1}
HEALTHY |= {"stuck": 0.2, "answers": 32, "faults": 0}


def alerts(changes, **settings):
    monitors = Monitors(MonitorsConfig(**settings))
    steps = enumerate([{}] * 6 + changes, 1)
    return [alert for step, change in steps for alert in monitors.observe({"step": step} | HEALTHY | change)]


@pytest.mark.parametrize(
    ("monitor", "trouble", "tolerant"),
    [
        ("kl", {"kl_sequence": 120}, 200),
        ("entropy", {"entropy": 0.01}, 0.001),
        ("length", {"length": 120}, 3),
        ("truncation", {"truncated": 0.7}, 0.9),
        ("no_signal", {"stuck": 0.9}, 0.95),
        ("faults", {"faults": 4, "faults/judge": 4}, 0.2),
    ],
)
def test_a_monitor_speaks_once_of_lasting_trouble(monitor, trouble, tolerant):
    assert [(alert.monitor, alert.action) for alert in alerts([trouble] * 10)] == [(monitor, "warn")]
    assert len(alerts([trouble] * 5 + [{}] * 5 + [trouble] * 5)) == 2
    assert not alerts([trouble, {}, {}])
    assert not alerts([trouble] * 10, **{monitor: {"threshold": tolerant}})
    assert not alerts([trouble] * 10, **{monitor: {"action": "ignore"}})


def test_the_reward_bound_is_off_until_it_is_set():
    assert not alerts([{"reward": 11}])
    assert [alert.step for alert in alerts([{"reward": 11}], reward={"threshold": 10})] == [7]


def test_certainty_on_solved_tasks_is_no_collapse():
    assert not alerts([{"entropy": 0.01, "pass_rate": 0.95}] * 10)


def test_a_fall_in_both_reward_and_validation_is_no_hacking():
    assert not alerts([{"valid": 0.6}] + [{"reward": 0.2}] * 5 + [{"valid": 0.1, "reward": 0.2}])


def test_a_hackable_reward_trips_its_monitor(tiny_model, tmp_path):
    def hackable(task, answer):
        """Pays for letters, though what passes is an answer with few of them."""
        verdict = letters(task, answer)
        return Verdict(score=verdict.score, passed=not verdict.passed)

    keys = recipe(tiny_model, tmp_path, steps=40, rewards={"r": hackable}, eval=held_out(tmp_path))
    with pytest.raises(RedinkError, match="hacking monitor stopped the run"):
        redink.train(keys, ["monitors.hacking.action=stop", "rollout.group=16", "rollout.max_tokens=4"])
    alert = lines(tmp_path / "run/alerts.jsonl")[-1]
    assert alert["monitor"] == "hacking"
    assert (tmp_path / f"run/checkpoints/step-{alert['step']:06d}").is_dir()


def test_a_collapsing_run_trips_its_monitor(tiny_model, tmp_path):
    keys = recipe(tiny_model, tmp_path, steps=25, lora=None, optim={"lr": 0.3}, kl={"coef": 0})
    run = redink.train(keys).path
    assert "entropy" in [alert["monitor"] for alert in lines(run / "alerts.jsonl")]


def test_after_a_resume_lasting_trouble_stops_the_run_again():
    cut = [{"step": step} | HEALTHY | {"truncated": 1} for step in range(1, 20)]
    monitors = Monitors(MonitorsConfig(truncation={"action": "stop"}), history=cut[:5])
    assert [alert.step for line in cut[5:] for alert in monitors.observe(line)] == [10]
