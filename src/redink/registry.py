"""What a domain offers, and how the core finds domains without importing any."""

import importlib
import importlib.metadata
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

ENTRY_POINT_GROUP = "redink.domains"


@dataclass(frozen=True, kw_only=True)
class Domain:
    name: str
    check: str  # the reward that decides `passed` for this domain's tasks
    rewards: Mapping[str, Any] = field(default_factory=dict)  # name -> VerifierFactory
    recipes: Mapping[str, Path] = field(default_factory=dict)


@cache
def domains() -> dict[str, Domain]:
    """The built-in domains, and those that installed packages register."""
    folder = Path(__file__).parent / "domains"
    found = [
        importlib.import_module(f"redink.domains.{module.name}").DOMAIN
        for module in pkgutil.iter_modules([str(folder)])
    ]
    found += [entry.load() for entry in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)]
    return {domain.name: domain for domain in found}
