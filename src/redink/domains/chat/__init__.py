"""Dialogue, judged by people's preferences or by a model of them. Its tasks have no check to pass."""

from pathlib import Path

from redink.domains.chat.formats import PREFERENCES
from redink.registry import Domain

DOMAIN = Domain(
    name="chat",
    check="reward_model",
    recipes={path.stem: path for path in sorted((Path(__file__).parent / "recipes").glob("*.yaml"))},
    formats=[PREFERENCES],
)
