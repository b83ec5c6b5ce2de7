"""Running one command function as the `redink` program would."""

import typer
from typer.testing import CliRunner


def run_command(command, *args, input=None):
    """Its standard output. An InputError, which the program would print, is raised."""
    app = typer.Typer()
    app.command()(command)
    result = CliRunner().invoke(app, list(map(str, args)), input=input, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout
