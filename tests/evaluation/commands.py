"""Running `redink` inside the test's process, and writing the files that it reads."""

import contextlib
import io
import json
import subprocess
import sys
from typing import NamedTuple
from unittest import mock

from redink.cli import main


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def records(self):
        assert self.code == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]


def redink(*arguments):
    """An error that would reach the user as a traceback is raised."""
    out, err = io.StringIO(), io.StringIO()
    code = 0
    with (
        mock.patch.object(sys, "argv", ["redink", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as exit:
            code = exit.code or 0
    return Outcome(code, out.getvalue(), err.getvalue())


def modules_imported(*arguments):
    """By the command, in a fresh interpreter."""
    command = [sys.executable, "-X", "importtime", "-m", "redink", *map(str, arguments)]
    timings = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {line.rpartition("|")[2].strip() for line in timings.splitlines()}


def write(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
