"""The files of a paper's repository."""

import json
from collections.abc import Mapping
from textwrap import indent
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from redink.domains.repro.families.parts import Family

CONFIG = "config.json"

_README = """\
# Code for the paper on {title}

Data: {dataset}.

An experiment calls `main(x, y, test_x, seed)` in train.py, which reads config.json and returns a number for
each row of test_x. The {metric} is computed from those, outside this repository.
"""
_TRAIN = """\
import json

import numpy as np

import data
import model


def main(x, y, test_x, seed):
    with open("config.json") as file:
        config = json.load(file)
    rng = np.random.RandomState(seed)
"""


def write_repository(
    family: "Family", settings: Mapping[str, float], rewritten: Mapping[str, str]
) -> dict[str, str]:
    """`rewritten` has, by name, the source of each function that is not the family's own."""
    files = {
        "README.md": _README.format(title=family.title, dataset=family.dataset, metric=family.metric.name),
        CONFIG: write_config(settings),
    }
    for module in ("data", "model"):
        sources = [rewritten.get(f.name, f.source) for f in family.functions if f.module == module]
        files[f"{module}.py"] = "\n\n".join(["import numpy as np\n", *sources])
    return files | {"train.py": _TRAIN + indent(family.training, "    ")}


def write_config(settings: Mapping[str, Any]) -> str:
    return json.dumps(settings) + "\n"


def read_config(files: Mapping[str, str]) -> dict[str, Any] | None:
    """None if an edit has left no JSON object there."""
    try:
        config = json.loads(files[CONFIG])
    except (ValueError, RecursionError):
        return None
    return config if isinstance(config, dict) else None
