"""What each family of tasks runs over, and inputs to test it with."""

from collections.abc import Callable, Sequence
from random import Random
from typing import Any, NamedTuple

from redink.domains.python.suite import parts
from redink.domains.python.suite.parts import Ending, Part


class Family(NamedTuple):
    name: str
    source: str  # tells apart the variants of one family
    parameter: str
    words: str
    head: str
    filters: Sequence[Part]
    changes: Sequence[Part]
    endings: Sequence[Ending]
    make_input: Callable[[Random], Any]


_WORDS = (  # noqa: SIM905
    "a an ant apple arrow at autumn bat bear blue boat bottle cat cedar do eagle east egg fern fox garden "
    "ice in inlet kite lantern moon north oak ocean otter pepper rain river rust sea silver star stone sun "
    "tea tiger toast tree umber up valley wren"
).split()


# Only Random.random() is promised to give the same stream in every Python version.
def pick(random: Random, choices: Sequence[Any]) -> Any:
    return choices[int(random.random() * len(choices))]


def _some(random: Random, choices: Sequence[Any]) -> list[Any]:
    return [pick(random, choices) for _ in range(pick(random, range(6, 11)))]


def _numbers(random: Random) -> list[int]:
    return _some(random, range(-6, 13))


def _over_numbers(source: str, words: str, head: str, sizes: range) -> Family:
    filters = [part for part in parts.NUMBER_FILTERS if part.name not in ("positive", "negative")]
    changes = [part for part in parts.NUMBER_CHANGES if part.name in ("unchanged", "square", "times", "plus")]
    return Family(
        "numbers", source, "n", words, head, filters, changes, parts.NUMBER_ENDINGS, lambda r: pick(r, sizes)
    )


FAMILIES = (
    Family(
        "lists",
        "items",
        "nums",
        "the numbers in the list nums",
        "x in nums",
        parts.NUMBER_FILTERS,
        parts.NUMBER_CHANGES,
        parts.NUMBER_ENDINGS,
        _numbers,
    ),
    Family(
        "strings",
        "words",
        "text",
        "the words in the string text",
        "x in text.split()",
        parts.WORD_FILTERS,
        parts.WORD_CHANGES,
        parts.WORD_ENDINGS,
        lambda random: " ".join(_some(random, _WORDS)),
    ),
    _over_numbers("range", "the integers from 1 to n", "x in range(1, n + 1)", range(1, 16)),
    _over_numbers("digits", "the digits of the positive integer n", "x in map(int, str(n))", range(1, 10**7)),
    Family(
        "dicts",
        "values",
        "scores",
        "the values in the dictionary scores",
        "key, x in scores.items()",
        parts.NUMBER_FILTERS,
        parts.NUMBER_CHANGES,
        parts.DICT_ENDINGS,
        lambda random: {pick(random, _WORDS): number for number in _numbers(random)},
    ),
)
