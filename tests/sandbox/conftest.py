import json
import subprocess
import sys
from pathlib import Path

import pytest


class Driver:
    def __init__(self, user, environment, python=sys.executable, **settings):
        self.process = subprocess.Popen(
            [python, "-B", Path(__file__).with_name("driver.py"), user, json.dumps(settings)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment,
            process_group=0,
        )

    def send(self, code, *, seconds=5, where="guest"):
        print(json.dumps([where, code, seconds]), file=self.process.stdin, flush=True)

    def __call__(self, code, **options):
        self.send(code, **options)
        return self.process.stdout.readline().strip()

    def close(self):
        self.process.communicate(timeout=60)


@pytest.fixture(scope="module")
def start_driver():
    started = []

    def start(*arguments, **settings):
        started.append(Driver(*arguments, **settings))
        return started[-1]

    yield start
    for driver in started:
        if driver.process.returncode is None:
            driver.close()
