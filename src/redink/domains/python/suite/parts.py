"""The parts that tasks are built from: what to keep, how to change it, and what to return.

Each has words for the prompt and code for the reference solution. `{k}` stands for a constant.
"""

from collections.abc import Sequence
from typing import NamedTuple


class Part(NamedTuple):
    name: str
    words: str
    code: str
    constants: Sequence[int | str] = ("",)


class Ending(NamedTuple):
    """`lines` may use {head} (of the loop), {test}, {value}, and {each}, the three as a comprehension."""

    name: str
    level: int
    words: str
    lines: Sequence[str]


_SMALL, _FACTORS, _LETTERS = range(2, 8), (3, 4, 5), "aeorst"

KEEP_ALL = Part("all", "", "True")
UNCHANGED = Part("unchanged", "", "x")

NUMBER_FILTERS = (
    Part("even", "are even", "x % 2 == 0"),
    Part("odd", "are odd", "x % 2 == 1"),
    Part("positive", "are positive", "x > 0"),
    Part("negative", "are negative", "x < 0"),
    Part("above", "are greater than {k}", "x > {k}", _SMALL),
    Part("below", "are less than {k}", "x < {k}", _SMALL),
    Part("at_least", "are greater than or equal to {k}", "x >= {k}", _SMALL),
    Part("at_most", "are less than or equal to {k}", "x <= {k}", _SMALL),
    Part("other_than", "are not equal to {k}", "x != {k}", _SMALL),
    Part("multiple", "are divisible by {k}", "x % {k} == 0", _FACTORS),
    Part("no_multiple", "are not divisible by {k}", "x % {k} != 0", _FACTORS),
)

NUMBER_CHANGES = (
    UNCHANGED,
    Part("square", "square each one", "x ** 2"),
    Part("cube", "cube each one", "x ** 3"),
    Part("double", "double each one", "x * 2"),
    Part("absolute", "take the absolute value of each one", "abs(x)"),
    Part("negate", "negate each one", "-x"),
    Part("times", "multiply each one by {k}", "x * {k}", range(3, 10)),
    Part("plus", "add {k} to each one", "x + {k}", range(1, 10)),
    Part("minus", "subtract {k} from each one", "x - {k}", range(1, 10)),
)

WORD_FILTERS = (
    Part("longer", "have more than {k} letters", "len(x) > {k}", (3, 4, 5)),
    Part("shorter", "have fewer than {k} letters", "len(x) < {k}", (4, 5, 6)),
    Part("exactly", "have exactly {k} letters", "len(x) == {k}", (3, 4, 5)),
    Part("even_length", "have an even number of letters", "len(x) % 2 == 0"),
    Part("starts", "start with '{k}'", "x.startswith('{k}')", "abst"),
    Part("ends", "end with '{k}'", "x.endswith('{k}')", "enrt"),
    Part("contains", "contain the letter '{k}'", "'{k}' in x", _LETTERS),
    Part("lacks", "do not contain the letter '{k}'", "'{k}' not in x", _LETTERS),
    Part("vowel", "start with a vowel", "x[0] in 'aeiou'"),
)

WORD_CHANGES = (
    UNCHANGED,
    Part("upper", "put each one in upper case", "x.upper()"),
    Part("capitalize", "capitalize each one", "x.capitalize()"),
    Part("reverse", "reverse each one", "x[::-1]"),
    Part("initial", "keep only the first letter of each one", "x[0]"),
    Part("behead", "remove the first letter of each one", "x[1:]"),
    Part("prefix", "keep only the first {k} letters of each one", "x[:{k}]", (2, 3)),
)


def _unless_empty(result: str, default: str) -> tuple[str, ...]:
    return "kept = [{each}]", "if not kept:", f"    return {default}", f"return {result}"


def _loop(start: Sequence[str], body: Sequence[str], result: str) -> tuple[str, ...]:
    return *start, "for {head}:", "    if {test}:", *(f"        {line}" for line in body), f"return {result}"


_ANY_ENDINGS = (
    Ending("list", 1, "return them as a list", ["return [{each}]"]),
    Ending("sorted", 1, "return them as a sorted list", ["return sorted({each})"]),
    Ending("set", 1, "return them as a set", ["return set({each})"]),
    Ending("last", 2, "return the last one, or None if there are none", _unless_empty("kept[-1]", "None")),
    Ending(
        "distinct",
        3,
        "return them as a list in their order, leaving out repeats",
        _loop(["result = []"], ["if {value} not in result:", "    result.append({value})"], "result"),
    ),
    Ending(
        "tally",
        3,
        "return a dictionary from each result to the number of times it occurs",
        _loop(["counts = {{}}"], ["counts[{value}] = counts.get({value}, 0) + 1"], "counts"),
    ),
)

NUMBER_ENDINGS = (
    *_ANY_ENDINGS,
    Ending("sum", 1, "return their sum", ["return sum({each})"]),
    Ending("max", 2, "return the largest, or None if there are none", _unless_empty("max(kept)", "None")),
    Ending("min", 2, "return the smallest, or 0 if there are none", _unless_empty("min(kept)", "0")),
    Ending(
        "spread",
        2,
        "return the largest minus the smallest, or -1 if there are none",
        _unless_empty("max(kept) - min(kept)", "-1"),
    ),
    Ending(
        "product",
        2,
        "return their product, or 1 if there are none",
        _loop(["product = 1"], ["product *= {value}"], "product"),
    ),
    Ending(
        "running_total",
        3,
        "return the list of their running totals",
        _loop(["total = 0", "totals = []"], ["total += {value}", "totals.append(total)"], "totals"),
    ),
    Ending(
        "alternating_sum",
        3,
        "return the first minus the second plus the third, and so on (0 if there are none)",
        _loop(["total = 0", "sign = 1"], ["total += sign * ({value})", "sign = -sign"], "total"),
    ),
)

WORD_ENDINGS = (
    *_ANY_ENDINGS,
    Ending("spaces", 1, "return them joined by spaces", ["return ' '.join({each})"]),
    Ending(
        "alphabetical",
        2,
        "return the first in alphabetical order, or '' if there are none",
        _unless_empty("min(kept)", "''"),
    ),
    Ending(
        "hyphens",
        2,
        "return them joined by hyphens, or 'none' if there are none",
        _unless_empty("'-'.join(kept)", "'none'"),
    ),
    Ending(
        "numbered",
        3,
        "return a list of them numbered from 1, in the form '1. word'",
        _loop(["lines = []"], ["lines.append(str(len(lines) + 1) + '. ' + {value})"], "lines"),
    ),
)

# A dictionary's values have no order worth asking about, but they have keys.
DICT_ENDINGS = (
    *(e for e in NUMBER_ENDINGS if e.name in ("sorted", "sum", "max", "min", "product", "tally")),
    Ending(
        "dict",
        1,
        "return them in a new dictionary under the same keys",
        ["return {{key: {value} for {head} if {test}}}"],
    ),
    Ending(
        "invert",
        3,
        "return a dictionary from each result to the sorted list of its keys",
        _loop(["keys = {{}}"], ["keys[{value}] = sorted([*keys.get({value}, []), key])"], "keys"),
    ),
)
