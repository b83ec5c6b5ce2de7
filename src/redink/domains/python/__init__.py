"""Python programming tasks, checked by their tests."""

from pathlib import Path

from redink.registry import Domain

_RECIPES = Path(__file__).parent / "recipes"

DOMAIN = Domain(
    name="python",
    check="tests",
    recipes={name: _RECIPES / f"{name}.yaml" for name in ("python", "quickstart")},
)
