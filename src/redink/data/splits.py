"""The names that people give to splits."""

import re
from functools import lru_cache

from redink.data.rows import keyword
from redink.records import Split

_NAMES: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "validation", "val", "dev"), "valid"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout", "heldout"), "test"),
    "fewshot": "fewshot",
}


@lru_cache(maxsize=1024)
def split_named(name: str) -> Split | None:
    """The split in a name such as "Validation", "train_sft" or "test-00000-of-00002.parquet"."""
    joined = re.sub(r"(few|held|hold)[-_ ]", r"\1", keyword(name))
    return next((_NAMES[word] for word in re.findall("[a-z]+", joined) if word in _NAMES), None)
