"""`redink serve`, as OpenEnv's own client, its validator and careless clients meet it."""

import json
import os
import re
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import httpx
import psutil
import pytest
from commands import modules_imported, redink
from serving import TOKEN, Counter, eventually, served, session
from toy_envs import Echo, Faulty
from websockets.exceptions import ConnectionClosed, InvalidStatus

from redink import Environment, Step
from redink.compat.openenv.server import read_config
from redink.compat.openenv.wire import MAX_MESSAGE_BYTES
from redink.registry import suites

DEPLOY = Path(__file__).parents[2] / "deploy" / "codefix"
COUNTER = f"{Path(__file__).parents[1] / 'serving.py'}:Counter"


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in ("REDINK_TOKEN", "TRACERL_TASK"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="module")
def counter():
    with served(Counter) as url:
        yield url


@pytest.fixture(scope="module")
def codefix():
    with served("codefix") as url:
        yield url


def client(url, **how):
    from openenv import GenericEnvClient

    return GenericEnvClient(base_url=url, **how).sync()


def http(method, url, **how):
    return httpx.request(method, url, trust_env=False, verify=False, timeout=60, **how)


def validate(*arguments):
    from openenv.cli.__main__ import app
    from typer.testing import CliRunner

    result = CliRunner().invoke(app, ["validate", *map(str, arguments), "--json"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize("difficulty", ["easy", "medium", "hard"])
def test_openenvs_client_plays_a_whole_codefix_episode(codefix, difficulty):
    with client(codefix) as env:
        first = env.reset(seed=5, difficulty=difficulty, episode_id="mine")
        assert first.observation.keys() == {"code", "logs", "test_score", "total_tests", "steps", "metadata"}
        assert first.observation["test_score"] < 1 and (first.reward, first.done) == (0, False)
        code, logs = first.observation["code"], first.observation["logs"]
        [row] = [row for row in suites()["codefix"]() if row["buggy"] == code and row["prompt"] in logs]
        assert row["difficulty"] == difficulty
        assert "assert" in env.step({"type": "run_tests"}).observation["logs"]
        assert not env.step({"type": "get_logs", "payload": None}).done
        last = env.step({"type": "apply_patch", "payload": row["solution"]})
        assert (last.reward, last.done, last.metadata["passed"]) == (1, True, True)
        assert env.state() == {"episode_id": "mine", "step_count": 3}
        with pytest.raises(RuntimeError, match="episode is over"):
            env.step({"type": "run_tests"})
        assert env.reset(seed=5, difficulty=difficulty).observation == first.observation
        assert env.state()["step_count"] == 0 and env.state()["episode_id"] not in ("mine", None)


def test_openenv_validate_passes(codefix):
    criteria = validate("--url", codefix)["criteria"]
    assert len(criteria) >= 6 and all(criterion["passed"] for criterion in criteria)
    assert validate(DEPLOY, "--level", "static", "--skip-build")["verdict"] == "pass"


def test_the_schema_is_the_environments_own_and_is_enforced(codefix):
    schema = http("GET", f"{codefix}/schema").json()
    assert schema["action"]["properties"]["type"]["enum"] == ["apply_patch", "run_tests", "get_logs"]
    assert {"code", "test_score", "done", "reward"} <= schema["observation"]["properties"].keys()
    with session(codefix) as ask:
        ask("reset", {"seed": 0})
        for action in ({"type": "fly"}, {}, {"type": "run_tests", "more": 1}, {"payload": 3, "metadata": 1}):
            assert ask("step", action)["code"] == "VALIDATION_ERROR"
        assert "easy, medium or hard" in ask("reset", {"difficulty": "odd"})["message"]
    assert http("POST", f"{codefix}/step", json={"action": {"type": "fly"}}).status_code == 422


def test_sessions_are_apart_and_limited(counter):
    with ExitStack() as opened:
        asks = [opened.enter_context(session(counter)) for _ in range(8)]
        for number, ask in enumerate(asks):
            ask("reset", {"seed": 10 * number})
        with session(counter) as ninth:
            refusal = ninth(None)
        assert (refusal["code"], refusal["max_sessions"]) == ("CAPACITY_REACHED", 8)
        totals = [ask("step", {"add": number})["observation"]["total"] for number, ask in enumerate(asks)]
        assert totals == [11 * number for number in range(8)]
        assert len({ask("state")["episode_id"] for ask in asks}) == len(Counter.open) == 8
    eventually(lambda: not Counter.open)
    assert "up to 8 sessions" in http("GET", f"{counter}/metadata").json()["description"]


def test_a_step_out_of_turn_and_a_wrong_reset_are_refused(counter):
    with session(counter) as ask:
        assert "Send reset first" in ask("step", {"add": 1})["message"]
        assert ask("reset", {"goal": 2})["metadata"]["text"] == "0 of 2"
        for arguments, named in (({"gaol": 2}, "gaol"), ({"seed": "1"}, "seed"), ({"task": {}}, "task.id")):
            assert named in ask("reset", arguments)["message"]
        assert ask("step", {"add": 2})["done"] is True
        assert "episode is over" in ask("step", {"add": 1})["message"]
        assert ask("state")["step_count"] == 1
    assert http("POST", f"{counter}/reset", json={"seed": 4}).json()["observation"]["total"] == 4
    refusal = http("POST", f"{counter}/step", json={"action": {"add": 1}})
    assert refusal.status_code == 400 and "HTTP keeps no state" in refusal.text
    eventually(lambda: not Counter.open)


def test_a_bad_message_gets_an_error_and_the_episode_goes_on(counter):
    def step(data):
        return f'{{"type": "step", "data": {data}}}'

    messages = ["", "{", "[1]", "null", b"\xff", "{}", '{"type": []}', '{"type": "fly"}', "[" * 100_000]
    messages += map(step, ["3", "{}", '{"add": "x"}', '{"add": NaN}', '{"add": 1e999}', '"\\ud800"'])
    messages += map(step, ["[" * 500 + "]" * 500, "9" * 5000, '{"metadata": {"parse": 1}}', '{"type": {}}'])
    messages += [step(f'{{"add": 1, "x": "{letter * (MAX_MESSAGE_BYTES // 2)}"}}') for letter in ("ab", "é")]
    with session(counter) as ask:
        ask("reset", {"seed": 1})
        for message in messages:
            assert ask(message, raw=True).keys() >= {"code", "message"}, message[:50]
        assert ask("step", {"add": 1, "x": "a" * (MAX_MESSAGE_BYTES - 100)})["observation"]["total"] == 2
    for body, status in ((b"[", 422), (b'{"seed": NaN}', 422), (b" " * (MAX_MESSAGE_BYTES + 1), 413)):
        assert http("POST", f"{counter}/reset", content=body).status_code == status


def test_an_idle_session_is_reaped_and_a_busy_one_is_not():
    with served(Counter, sessions=1, idle=1) as url:
        with session(url) as ask:
            ask("reset")
            assert ask("step", {"add": 1, "sleep": 1.2})["observation"]["total"] == 1
            assert "1 idle seconds" in ask(None)["message"]
            with pytest.raises(ConnectionClosed):
                ask(None)
            with session(url) as other:
                assert other("state")["step_count"] == 0
        eventually(lambda: not Counter.open)


def test_values_that_are_no_objects_travel_in_one_field():
    with served({"use": Echo, "render": lambda seen: seen.upper()}) as url, session(url) as ask:
        first = ask("reset", {"seed": 3})
        assert (first["observation"]["value"], first["metadata"]["text"]) == ("Start 3", "START 3")
        assert ask("step", {"value": "four"})["observation"]["value"] == "You said 4."


@pytest.mark.parametrize(("way", "words"), [("step", "ValueError: no step"), ("nan", "reward is nan")])
def test_an_environments_failure_is_an_error_of_its_session(way, words):
    with served({"use": Faulty, "options": {"way": way, "every": 2}}) as url, session(url) as ask:
        ask("reset", {"seed": 0})
        assert words in ask("step", {"value": "x"})["message"]
        ask("reset", {"seed": 1})
        assert ask("step", {"value": "x"})["observation"]["value"] == "You said 1."


def test_a_users_class_works_on_one_thread_and_may_print_anything():
    class Where(Environment):
        def reset(self, seed=None, task=None):
            return threading.get_ident()

        def step(self, action):
            return Step(observation="\ud800")

    with served(Where) as url, session(url) as one, session(url) as other:
        assert one("reset")["observation"] == other("reset")["observation"]
        assert one("step", {})["observation"]["value"] == "?"


def test_a_token_is_asked_for_on_http_and_websocket_alike():
    right = {"Authorization": f"Bearer {TOKEN}"}
    with served(Counter, token=TOKEN) as url:
        for wrong in ({}, {"Authorization": f"Bearer {TOKEN[:-1]}"}, {"Authorization": TOKEN}):
            for method, path in (("GET", "/schema"), ("GET", "/docs"), ("POST", "/reset"), ("POST", "/mcp")):
                assert http(method, url + path, headers=wrong).status_code == 401
            with pytest.raises(InvalidStatus, match="403"), session(url, additional_headers=wrong):
                pass
        assert http("GET", f"{url}/schema", headers={"Authorization": b"Bearer \xff"}).status_code == 401
        assert http("GET", f"{url}/health").json() == {"status": "healthy"}
        assert http("POST", f"{url}/reset", headers=right).status_code == 200
        with client(url, headers=right) as env:
            assert env.reset(seed=2).observation["total"] == 2


def test_without_a_token_a_page_from_elsewhere_is_refused(counter):
    with pytest.raises(InvalidStatus, match="403"), session(counter, origin="https://page.example"):
        pass
    assert http("POST", f"{counter}/reset", headers={"Origin": "null"}).status_code == 403
    assert http("POST", f"{counter}/reset", headers={"Origin": counter}).status_code == 200


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"])
def test_off_loopback_it_does_not_listen_without_a_token(host, monkeypatch):
    asked = []

    def never_listen(address, **_):
        asked.append(address)
        raise OSError("not in a test")

    monkeypatch.setattr(socket, "create_server", never_listen)
    for token in ("", "short"):
        monkeypatch.setenv("REDINK_TOKEN", token)
        outcome = redink("serve", COUNTER, "--host", host)
        assert outcome.code == 2 and "Set REDINK_TOKEN" in outcome.err and not asked
    monkeypatch.setenv("REDINK_TOKEN", TOKEN)
    assert "Cannot listen" in redink("serve", COUNTER, "--host", host).err
    assert asked == [(host, 8000)]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["codfix"], "Did you mean 'codefix'"),
        (["missing.py:Env"], "no file missing.py"),
        ([COUNTER, "env.options.size=2"], "env.options do not fit"),
        ([COUNTER, "env.max_turns=2"], "no effect on a server"),
        ([COUNTER, "steps=2"], "Unknown key 'steps'"),
        ([COUNTER, "--idle", "nan"], "--idle"),
    ],
)
def test_bad_arguments_are_refused(arguments, words):
    outcome = redink("serve", *arguments, "--port", 0)
    assert outcome.code == 2 and words in outcome.err


def test_an_override_may_name_the_environment():
    config = read_config(["env.gym=Taxi-v4", "sandbox.timeout=3"])
    assert (config.env.gym, config.sandbox.timeout) == ("Taxi-v4", 3)


def test_a_taken_port_and_a_missing_package_are_explained(counter, monkeypatch):
    outcome = redink("serve", COUNTER, "--port", counter.rpartition(":")[2])
    assert outcome.code == 2 and "another --port" in outcome.err
    monkeypatch.setitem(sys.modules, "openenv", None)
    outcome = redink("serve", COUNTER)
    assert outcome.code == 2 and "redink[openenv]" in outcome.err
    assert not {"openenv", "uvicorn", "torch"} & modules_imported("serve", "--help")


def test_the_command_serves_on_loopback_with_its_token_and_leaves_nothing_behind():
    command = [sys.executable, "-m", "redink", "serve", "codefix", "--port", "0", "sandbox.workers=1"]
    variables = os.environ | {"REDINK_TOKEN": TOKEN}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=variables) as server:
        try:
            line = server.stderr.readline()
            url = re.search(r"(http://127\.0\.0\.1:\d+) for up to 64 sessions", line)[1]
            assert http("GET", f"{url}/schema").status_code == 401
            with session(url, additional_headers={"Authorization": f"Bearer {TOKEN}"}) as ask:
                assert "def " in ask("reset")["observation"]["code"]
                workers = psutil.Process(server.pid).children(recursive=True)
                server.terminate()
                assert server.wait(60) == 0
        finally:
            server.kill()
        assert server.stderr.read() == "" and TOKEN not in line
    assert workers
    eventually(lambda: not any(w.is_running() and w.status() != psutil.STATUS_ZOMBIE for w in workers))
