"""What the launcher has told this process. No torch."""

import os
from contextlib import AbstractContextManager

from redink.core.imports import hidden


def launched_processes() -> int:
    # A scheduler may set WORLD_SIZE alone, for processes that are not meant to meet.
    met = all(os.environ.get(name) for name in ("RANK", "MASTER_ADDR"))
    return int(os.environ.get("WORLD_SIZE") or 1) if met else 1


def is_main_rank() -> bool:
    return launched_processes() == 1 or int(os.environ["RANK"]) == 0


def deepspeed_hidden() -> AbstractContextManager[None]:
    """transformers imports DeepSpeed to save any model, if it can. That takes time, and prints to stdout."""
    return hidden("deepspeed")
