"""OpenEnv servers on loopback, inside the test's process, which so imports openenv only once."""

import json
import socket
import threading
import time
from contextlib import contextmanager

import numpy as np
from websockets.sync.client import connect

from redink import Environment, Mark, Step
from redink.compat.openenv.server import open_server
from redink.config import EnvConfig, SandboxConfig
from redink.environments.catalog import open_supply

TOKEN = "a-secret-of-24-characters"


class Counter(Environment):
    """Add numbers to the seed until it reaches `goal`."""

    open = set()  # noqa: RUF012

    def reset(self, seed=None, task=None, goal=100):
        self.open.add(self)
        self.total, self.goal = seed or 0, task.data["goal"] if task else goal
        return {"total": np.int64(self.total), "goal": self.goal}

    def parse(self, text):
        if not text.strip().isdecimal():
            raise ValueError("Write a number.")
        return {"add": int(text)}

    def step(self, action):
        time.sleep(action.get("sleep", 0))
        self.total += action["add"]
        return Step(
            observation={"total": self.total, "goal": self.goal, "done": "its own field"},
            reward=action["add"] / 10,
            done=self.total >= self.goal,
            passed=self.total == self.goal if self.total >= self.goal else None,
            marks=[Mark(start=0, end=1, value=-1, message="too far")] * (self.total > self.goal),
            message="counted",
        )

    def render(self, observation):
        return f"{observation['total']} of {observation['goal']}"

    def close(self):
        self.open.discard(self)


@contextmanager
def running(server):
    """The URL of a uvicorn server."""
    with socket.create_server(("127.0.0.1", 0)) as door:
        thread = threading.Thread(target=server.run, args=[[door]])
        url = f"http://127.0.0.1:{door.getsockname()[1]}"
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def served(env, *, sessions=8, idle=600, token=None):
    env = EnvConfig.model_validate(env)
    with (
        open_supply(env, SandboxConfig(workers=1)) as supply,
        open_server(supply, env, sessions=sessions, idle=idle, token=token) as server,
        running(server) as url,
    ):
        yield url


@contextmanager
def session(url, **how):
    """A function that sends one message, as it is or as a type and its data, and returns the reply's data."""
    with connect(f"ws{url[4:]}/ws", proxy=None, max_size=None, **how) as socket:

        def ask(kind, data=None, *, raw=False):
            if kind is not None:
                message = {"type": kind} if data is None else {"type": kind, "data": data}
                socket.send(kind if raw else json.dumps(message))
            return json.loads(socket.recv(60))["data"]

        yield ask


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
