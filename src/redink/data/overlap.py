"""Recognising one task in two sources. Equal ids prove nothing: unrelated files number their rows alike."""

import hashlib
import json
from collections.abc import Iterable

from redink import registry
from redink.records import Task


def prompt_hash(task: Task) -> str:
    """Equal for prompts that differ only in spacing, or in being wrapped as a user's message."""
    if isinstance(task.prompt, str):
        turns = [task.prompt]
    else:
        turns = [str(message.get("content")) for message in task.prompt]
    return _digest([" ".join(turn.split()) for turn in turns])


def fingerprints(task: Task) -> set[str]:
    """Two tasks are the same if they share one of these."""
    domain = registry.domains().get(task.domain or "")
    return {prompt_hash(task), *map(_digest, domain.identities(task) if domain else ())}


def all_fingerprints(tasks: Iterable[Task]) -> set[str]:
    return {fingerprint for task in tasks for fingerprint in fingerprints(task)}


def count_shared(tasks: Iterable[Task], others: Iterable[Task]) -> int:
    """How many of `tasks` are among `others`."""
    known = all_fingerprints(others)
    return sum(not known.isdisjoint(fingerprints(task)) for task in tasks)


def _digest(value: object) -> str:
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=12).hexdigest()
