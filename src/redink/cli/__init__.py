"""The `redink` command. Commands import their work lazily, so that `--help` answers at once."""

import sys

import typer

from redink.errors import InputError, RedinkError
from redink.terminal import printable

app = typer.Typer(
    help="Train language models by reinforcement learning against programs that check their work.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def main() -> None:
    try:
        app(prog_name="redink")
    except RedinkError as error:
        print(f"redink: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
