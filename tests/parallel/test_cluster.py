"""Grading and environments on a real Ray cluster of one node, on loopback."""

import functools
import os
import sys
import types
from unittest import mock

import pytest
from commands import write
from toy import lines, recipe, untimed_metrics
from toy_envs import Echo, Meeting, Tally, play_tally

import redink
from redink import InputError
from redink.config import EnvConfig, RayConfig, SandboxConfig
from redink.core.errors import RedinkError
from redink.core.records import Attempt
from redink.core.seed_tasks import seed_task
from redink.environments.vector import open_vector_env

# `blow` ends its own process if it is the first to find a file named fuse.
DYING = """
import os, zlib
from pathlib import Path
from toy_envs import Echo

def blow():
    try:
        Path(__file__).with_name("fuse").unlink()
    except FileNotFoundError:
        return
    os.kill(os.getpid(), 9)

def reward(completions, trainer_state, log_metric, **_):
    if trainer_state.global_step == 1:
        blow()
    log_metric("seen", 1)
    return [zlib.crc32(str(completion).encode()) / 2**32 for completion in completions]

def poison(task, answer):
    if answer == Path(__file__).with_name("poison").read_bytes().decode():
        os.kill(os.getpid(), 9)
    return len(answer)

class Fragile(Echo):
    def parse(self, text):
        if len(text) % 3 == 0:
            raise ValueError("again")
        return text

    def step(self, action):
        if self.taken == 1:
            blow()
        return super().step(action)
"""


@pytest.fixture(scope="module")
def cluster():
    settings = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which keeps it to loopback
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_enable_worker_prestart": "0",  # spare workers, which each take a second to start
        "RAY_prestart_worker_first_driver": "0",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    with mock.patch.dict(os.environ, settings):
        from ray._private import ray_constants
        from ray.cluster_utils import Cluster

        assert not ray_constants.ENABLE_RAY_CLUSTER  # read on import
        # Without the head's API server, which asks cloud metadata services where it is running.
        with mock.patch("ray._private.node.Node.start_api_server"):
            node = {"num_cpus": 2, "object_store_memory": 10**8, "node_ip_address": "127.0.0.1"}
            node |= {"no_monitor": True, "include_log_monitor": False}  # for autoscaling, and workers' output
            cluster = Cluster(initialize_head=True, head_node_args=node)
        yield cluster.address
        cluster.shutdown()


@pytest.fixture(scope="module")
def dying(tmp_path_factory):
    file = tmp_path_factory.mktemp("dying") / "dying.py"
    file.write_text(DYING)
    return file


@pytest.fixture(scope="module")
def local_run(tiny_model, dying):
    """The recipe for each kind of work, and its run without Ray."""

    @functools.cache
    def run(kind):
        keys = recipe(tiny_model, dying.parent, rewards={"r": f"{dying}:reward"})
        env = f"{dying}:Fragile"
        keys |= {"env": env, "rewards": {}} if kind == "environment" else {}
        return keys, redink.train(keys, out=dying.with_name(kind)).path

    return run


# With 3 workers for 2 CPUs, one is never ready, and there may be no room to restart the one that is killed.
@pytest.mark.parametrize(("kind", "workers"), [("reward", 3), ("environment", 2)])
def test_a_worker_killed_midway_changes_nothing_in_the_run(
    cluster, local_run, tmp_path, dying, kind, workers, capsys
):
    keys, local = local_run(kind)
    (fuse := dying.with_name("fuse")).touch()
    remote = redink.train(keys, ray={"address": cluster, "workers": workers}, out=tmp_path / "run").path
    assert not fuse.exists() and "A Ray worker was lost" in capsys.readouterr().err
    assert untimed_metrics(remote) == untimed_metrics(local)
    for file in local.glob("episodes/*"):
        assert lines(remote / "episodes" / file.name) == lines(file)


def test_an_answer_that_ends_every_worker_ranks_last_and_costs_no_other(cluster, local_run, tmp_path, dying):
    keys, local = local_run("reward")
    dying.with_name("poison").write_bytes(lines(local / "episodes/step-000001.jsonl")[0]["response"].encode())
    keys = keys | {"rewards": {"r": f"{dying}:poison"}, "steps": 1}
    run = redink.train(keys, ray=cluster, out=tmp_path / "run").path
    assert [e.get("caused_by") for e in lines(run / "episodes/step-000001.jsonl")] == ["answer"] + [None] * 7


def test_async_environments_overlap_on_one_worker_and_keep_their_tools(cluster):
    from redink.compat.ray.proxies import open_cluster

    with open_cluster(RayConfig(address=cluster, workers=1, timeout=120), 60) as (_, factory):
        assert play_tally({"use": Tally}, open_factory=factory) == play_tally({"use": Tally})
        with open_vector_env(EnvConfig(use=Meeting), SandboxConfig(), [], open_factory=factory) as envs:
            verdicts = envs.replay([Attempt(task=seed_task(seed), answer="a") for seed in range(4)])
    assert [verdict.status for verdict in verdicts] == ["truncated"] * 4


def test_a_step_that_is_sent_again_after_its_reply_was_lost_counts_once(cluster, monkeypatch):
    from redink.compat.ray.worker import Setup, SetupRef, Worker

    setup = Setup(
        name="echo", config=EnvConfig(use=Echo, options={"turns": 2}), sandbox=SandboxConfig(), timeout=60
    )
    monkeypatch.setattr("ray.get", lambda _: setup)
    worker, calls = Worker(), [("reset", (), {"seed": 0}), ("step", ("a",), {})]
    first, second = (worker.play(SetupRef("setup"), "episode", calls) for _ in range(2))
    assert first == second and not second.done


def test_a_worker_that_cannot_start_is_reported_and_not_restarted(cluster, monkeypatch):
    from redink.compat.ray import actor_pool

    monkeypatch.setitem(sys.modules, "only_here", module := types.ModuleType("only_here"))

    class Unimportable(actor_pool.Worker):
        needs = module

    monkeypatch.setattr(actor_pool, "Worker", Unimportable)
    with (
        actor_pool.open_actor_pool(RayConfig(address=cluster, workers=1, timeout=120)) as pool,
        pytest.raises(RedinkError, match=r"did not start.*only_here"),
    ):
        pool.call("ready")


def test_programs_run_in_a_workers_own_sandbox(cluster, tiny_model, tmp_path):
    rows = [{"id": n, "prompt": f"f{n}", "tests": [f"assert f() == {n}"]} for n in (1, 2)]
    keys = recipe(tiny_model, tmp_path, data=str(write(tmp_path / "t.jsonl", *rows)), rewards={"tests": 1})
    prompt = {"opening": "```python\ndef f():\n    return 1\n```\n"}
    run = redink.train(keys, prompt=prompt, ray={"address": cluster, "workers": 1}, steps=1).path
    passed = {
        (episode["task_id"], episode["passed"]) for episode in lines(run / "episodes/step-000001.jsonl")
    }
    assert passed == {("1", True), ("2", False)}


def test_what_a_worker_refuses_is_refused_at_the_start(cluster, tiny_model, tmp_path):
    with pytest.raises(InputError, match="unexpected keyword argument 'turn'"):
        redink.train(
            recipe(
                tiny_model,
                tmp_path,
                ray={"address": cluster, "workers": 1},
                env={"use": Echo, "options": {"turn": 1}},
            )
        )
    assert not (tmp_path / "run").exists()
