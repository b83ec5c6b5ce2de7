"""`redink train` and `redink check`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from redink.errors import InputError
from redink.terminal import printable

_RECIPE = "A built-in recipe (quickstart, python) or a YAML file, then key=value overrides."


def train(
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="RECIPE [key=value ...]", help=_RECIPE)
    ] = None,
    resume: Annotated[Path | None, typer.Option(metavar="RUN", help="Continue this run.")] = None,
) -> None:
    """Train a model by a recipe, or continue a run."""
    from redink import training
    from redink.runs.display import describe_summary

    recipe, overrides = _split(arguments or [])
    if recipe is None and resume is None and not overrides:
        raise InputError("Name a recipe, as in: redink train quickstart")
    result = training.train(recipe, overrides, resume=resume)
    print(describe_summary(result.summary))
    print(printable(f"Model:  {result.path / result.summary['checkpoint']}"))
    print(printable(f"Report: {result.path / 'report.html'}"))


def check(
    arguments: Annotated[list[str], typer.Argument(metavar="RECIPE [key=value ...]", help=_RECIPE)],
) -> None:
    """Try a recipe without training: its data, its rewards, its signal and its cost."""
    from redink.recipes import load_recipe

    recipe, overrides = _split(arguments)
    config = load_recipe(recipe or {}, overrides)

    from redink.learn import preflight

    findings = []

    def say(ok: bool, text: str) -> None:
        findings.append(ok)
        print(printable(f"{'ok' if ok else 'PROBLEM':8}{text}"), flush=True)

    preflight.check(config, say)
    raise typer.Exit(0 if all(findings) else 1)


def _split(arguments: list[str]) -> tuple[str | None, list[str]]:
    if arguments and ("=" not in arguments[0] or os.path.isfile(arguments[0])):  # noqa: PTH113
        return arguments[0], arguments[1:]
    return None, arguments
