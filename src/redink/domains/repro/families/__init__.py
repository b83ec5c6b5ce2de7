"""The kinds of model that papers are about, a module each."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from redink.domains.repro.families.parts import Family

NAMES = ("logistic", "ridge", "mlp", "kmeans", "bayes", "factorization")


def family_named(name: str) -> "Family":
    # On demand, so that listing tasks does not wait for numpy.
    return import_module(f"{__name__}.{name}").FAMILY
