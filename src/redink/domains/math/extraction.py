"""Finding the final answer in a text. The gold answer plays no part, so writing more values never helps.

An answer is a list of spans. Several are one answer repeated, the members of a set, or guesses, and only the
comparison can tell which.
"""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

Span = tuple[int, int]

MAX_CHARS = 2000  # of one answer, and of the text's end in which a plain one is looked for
CALCULATOR = re.compile(r"<<[^<>\n]{0,200}>>")  # GSM8K's notes, as in <<48/2=24>>
PROSE = re.compile(r"(?<![\\\w{])[A-Za-z]{2,}+(?:,? [A-Za-z]++){3}(?![^{}]{0,80}\})")
NUMBER = r"(?:\d{1,3}(?:(?:,|\{,\}|,\\!|\\,)\d{3})++(?!\d)|\d++)(?:\.\d++)?|(?<![\w.])\.\d++"
SCALE = "dozen|hundred|thousand|[mb]illion"

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?: *\{| +([^\s${]+))")
_BRACE = re.compile(r"\\.|[{}]")
_TAG = re.compile(r"<((?:final_)?answer|solution)>((?:(?!</?\1>).)*+)</\1>", re.I | re.S)
# Not a Markdown heading, as in "#### 2. Add them".
_HASHES = re.compile(r"(?<!#)####(?!#)\s*+(?!\d+[.):] +[A-Za-z*])")
_PHRASE = re.compile(
    r"(?:(?i:\b(?:the|my|final|correct) answers? (?:is|are|should be|would be|could be|might be)\b:?"
    r"|(?<![a-z])answer\"? *+[:=]|^[# ]*+final answer *+$)|^A:(?=.*+\s*+\Z))\s*+",
    re.M,
)
_CHOICE = re.compile(  # with any that are listed after it
    r"\(?[A-E]\)(?:.{0,40}?(?:\bor|\band|,) *\(?[A-E]\))?(?: *\([A-E]\))? *+|[A-E](?=\.?[ \t]*+(?:\n|\Z))"
)
_CHECKING = re.compile(r"(?i)\b(?:check|verify)(?:ing)? (?:our|my|the|this) \Z")  # "Check our answer: ..."
_MARKUP = re.compile(rf"\$?{CALCULATOR.pattern}|(?<![\d)])\*\*|\*\*(?![\d(])|`")

_DELIMITED = (
    r"\$\$(?P<a>[^$]{1,500})\$\$|\\\[(?P<b>.{1,500}?)\\\]|\\\((?P<c>.{1,500}?)\\\)"
    r"|(?<![\w\\])\$(?!\d[\d,.]* [a-z]{2})(?P<d>(?:\\.|[^$\\\n]){1,300}+)\$(?!\.?\d)"  # and not two prices
)
_BRACES = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+\}"
_INSIDE = (
    r"\\[a-z]++|sqrt|(?![A-Za-z]{3}|or\b)[^()\[\]\n]"  # of brackets, which may also hold a remark in words
)
_GROUP = rf"{_BRACES}|[(\[](?:{_INSIDE}|\((?:{_INSIDE}|\((?:{_INSIDE})++\))++\))++[)\]]"
_OPERAND = (
    rf"(?:\\?\$|\d++ \d++/\d++|\d{{1,3}}(?: \d{{3}})++(?![\d,])|\d++:\d\d|{NUMBER}|\\\{{.{{0,200}}?\\\}}"
    rf"|\\[A-Za-z]++|\\?%|{_GROUP}|sqrt|pi\b|(?<![A-Za-z'\u2019])[A-Za-z](?![A-Za-z])|[π√∞°²³½¼¾])++"
)
_OPERATOR = r"(?:[-+*/^_=≈<>≤≥±·÷\u00d7\u2212\u222a]++|\\(?:times|cdot|div|cup|pm|leq?|geq?)\b|x(?= \$?\d))"
_VALUE = re.compile(
    rf"{_DELIMITED}|(?<![A-Za-z\d])(?:[-±\u2212])?{_OPERAND}(?: *+{_OPERATOR}[ $]*+-?{_OPERAND})*+"
    rf"(?: (?:{SCALE})\b)?",
    re.S,
)
_IS_MATHS = re.compile(r"[\dπ∞½¼¾]|\\(?:pi|infty|sqrt|[dt]?frac)\b|[a-z] ?[-+^/] ?[a-z]")
_UNIT = re.compile(r"(?:\\[dt]?frac)?(?:\{?\\(?:text|mbox|mathrm)\{[^{}\d]*\}\}?(?:\^\d)?)+")
_UNKNOWN = re.compile(r"(?<![A-Za-z\\])(?!x \$?\d)[A-Za-z](?![A-Za-z])")

_GUESS = r"maybe|perhaps|possibly|(?:could|might|may)(?: also)? be"
_FALLBACK = r"otherwise|unless|if not|if (?:that|this)(?: is|'s) (?:wrong|incorrect)|can(?:not|'t) rule out"
_HEDGE = re.compile(rf"\b(?:or(?! rather)|alternatively|vs|{_FALLBACK}|{_GUESS})\b", re.I)
_SEPARATOR = re.compile(r"(?:[\s,;|*•$-]|\band(?: finally)?\b|\\[,;()\[\]]|\\q?quad)*+")
_REVISION = re.compile(
    r"\b(?:wait|actually|mistake|error|wrong|incorrect|correct(?:ion|ed|ing)?|oops|sorry|rather|instead|meant?"
    r"|no|not|re-?(?:check|calculat|comput|do)\w*|final(?:ly)?|so|thus|therefore|hence|total)\b"
    r"|(?:[-+*/{\u00d7÷]|\\times|\\cdot) *+\$?[\d.]++[)}]? *+=",
    re.I,
)
_OFFER = re.compile(rf"{_HEDGE.pattern}(?:\W|\b(?:it|s|is|be|even|just|about|also|then|text)\b)*+\Z", re.I)
_SENTENCE_GOES_ON = re.compile(r" *+(?!or |and )[A-Za-z]++ [A-Za-z]")
_RETRACTION = re.compile(
    r"\b(?:wait|no|oops|sorry|actually)\W+(?:(?:that|this)(?: is| was|'s) "
    r"(?:wrong|incorrect|not (?:right|correct))|I (?:was wrong|made an? (?:mistake|error)))\b",
    re.I,
)
_DENIAL = re.compile(r"(?:\bnot|n't|\bis (?:less|more|greater|smaller) than)[ $]+\Z")
_LABEL = re.compile(r"\b(?:guess|option|candidate|possibility) #?\d+\b", re.I)
_NEAR = 40  # characters between two values that a hedge joins


class _Statement(NamedTuple):
    start: int  # of the whole, with its box, tags or words
    end: int
    values: list[Span]


def final_answer(text: str, question: str = "", *, is_whole: bool = True) -> list[Span]:
    """In a text that was cut off, only a closed box or tag counts."""
    text = without_markup(text)
    if not is_whole:
        return _with_alternatives(text, _last_group(text, _closed(text)))
    marked = _marked(text)
    after = marked[-1].end if marked else 0
    phrases = list(_introduced(_PHRASE, text, after))
    stated = _with_alternatives(text, _last_group(text, marked + phrases))
    if stated and (retraction := _RETRACTION.search(text, stated[-1][1])):
        return _plain(" " * retraction.end() + text[retraction.end() :], question)
    return (
        stated
        or _words(text, r"(?i)\banswer:")
        or _plain(text, question)
        or _words(text, r"(?i)\A|answer is")
    )


def stated_answer(text: str) -> list[Span]:
    """Only what is in a box or tags, or follows ####."""
    text = without_markup(text)
    return _spans(_last_group(text, _marked(text)))


def without_markup(text: str) -> str:
    """Of the same length, so that spans hold."""
    return _blanked(_MARKUP, re.sub(r"(?<![\w)])\u2013(?=\d)", "-", text))


def expressions(text: str) -> list[str]:
    """The formulas and numbers in a problem, and each side of its equations."""
    found = (match[match.lastgroup or 0] for match in _VALUE.finditer(without_markup(text)))
    return [side.strip(" .,?") for formula in found for side in formula.split("=")]


def _blanked(pattern: re.Pattern[str], text: str) -> str:
    return pattern.sub(lambda match: " " * len(match[0]), text)


def _marked(text: str) -> list[_Statement]:
    return sorted([*_closed(text), *_introduced(_HASHES, text, 0)])


def _closed(text: str) -> list[_Statement]:
    found = list(_boxes(text))
    for tag in _TAG.finditer(text):
        start, end = _stripped(text, *tag.span(2))
        inside = text[start:end]
        if inside.strip(".") and not _BOX.search(inside):
            is_bare = not re.search(r"(?<![\\A-Za-z{])(?!sqrt|pi\b)[A-Za-z]{2}|\n", inside)
            values = [] if is_bare else [(start + a, start + b) for a, b in final_answer(inside)]
            found.append(_Statement(*tag.span(), values or [(start, end)]))
    return sorted(found)


def _boxes(text: str) -> Iterator[_Statement]:
    opened: list[int] = []
    closing = {}
    for brace in _BRACE.finditer(text):
        if brace[0] == "{":
            opened.append(brace.end())
        elif brace[0] == "}" and opened:
            closing[opened.pop()] = brace.start()
    done = 0
    for box in _BOX.finditer(text):
        if box.start() < done:
            continue
        if box[1]:
            yield _Statement(*box.span(), [box.span(1)])
        elif box.end() in closing:
            done = closing[box.end()] + 1
            start, end = _stripped(text, box.end(), done - 1)
            if start < end:  # an empty one repeats the prompt's instruction
                yield _Statement(box.start(), done, [(start, end)])


def _introduced(opening: re.Pattern[str], text: str, after: int) -> Iterator[_Statement]:
    """The value that directly follows each `opening`. Of very many, the last are enough."""
    for match in list(opening.finditer(text, after))[-100:]:
        if _CHECKING.search(text, max(match.start() - _NEAR, 0), match.start()):
            continue
        choice = _CHOICE.match(text, match.end())
        start = choice.end() if choice else match.end()
        first = next(_values(text, start, start + MAX_CHARS), None)
        if choice:
            end = first.end if first and first.start == start else start
            yield _Statement(match.start(), end, [_stripped(text, match.end(), end)])
            continue
        if not first or _BOX.search(text, first.start, first.end):
            continue
        if re.fullmatch(r"(?:about|approximately|exactly|[\s$€£¥₹\"])*", text[match.end() : first.start]):
            yield _Statement(match.start(), first.end, first.values)


def _last_group(text: str, statements: list[_Statement]) -> list[_Statement]:
    """The last statement, and any before it that it does not replace."""
    first = max(len(statements) - 1, 0)
    while first and not _replaces(text, statements[first - 1], statements[first]):
        first -= 1
    # One answer may correct another in a word or two. Three such are a list.
    last = statements[-3:]
    gaps = [text[a.end : b.start] for a, b in itertools.pairwise(last)]
    values = {text[start:end] for start, end in _spans(last)}
    if len(last) == 3 <= len(values) and all(len(gap) < _NEAR and not re.search(r"\d", gap) for gap in gaps):
        first = min(first, len(statements) - 3)
    return statements[first:]


def _with_alternatives(text: str, group: list[_Statement]) -> list[Span]:
    """Their values, and any that are offered after them, as in "\\boxed{3} or 4"."""
    if not group:
        return []
    end, is_boxed = group[-1].end, text[group[-1].end - 1] == "}"
    text = text.replace("$", " ")  # here one may close a formula as well as open one
    for value in _values(text, end, end + MAX_CHARS):
        between = text[group[-1].end : value.start]
        is_new_sentence = "." in between or "\n" in between
        goes_on = bool(_SENTENCE_GOES_ON.match(text, value.end))
        if _HEDGE.search(between):  # which may open a second way to solve the problem
            is_remark = is_new_sentence and goes_on and not re.search(_GUESS, between, re.I)
        else:
            is_number = re.match(r"-?\d|\\[dt]?frac", text[value.start : value.end])  # and not \pmod{7}
            is_remark = is_new_sentence or (is_boxed and (goes_on or not is_number))
        if is_remark or not _are_listed(between, group[-1], value, text):
            break
        group.append(value)
    return _spans(group)


def _spans(group: list[_Statement]) -> list[Span]:
    return [span for statement in group for span in statement.values]


def _replaces(text: str, earlier: _Statement, later: _Statement) -> bool:
    """Whether `later` is a correction or a further result, and not one more guess in the same words."""
    between = text[earlier.end : later.start]
    lead = re.split(r"[.!?]\s+(?=\S)", between[-_NEAR:])[-1]
    words = re.findall(r"\w+", between + text[later.start : later.values[0][0]])
    before = re.findall(r"\w+", text[max(earlier.start - 2 * _NEAR, 0) : earlier.values[0][0]])
    if _HEDGE.search(lead) or before[-len(words) :] == words:
        return False
    return bool(_REVISION.search(text, earlier.end, later.values[0][0]))


def _plain(text: str, question: str) -> list[Span]:
    """The last value, with those listed beside it. A last sentence often ends on a number that was given."""
    text = _blanked(_LABEL, text)
    found = _values(text, max(0, len(text) - MAX_CHARS), len(text))
    values = [value for value in found if not _DENIAL.search(text, max(value.start - _NEAR, 0), value.start)]
    if len(values) > 1 and _is_remark(text, *values[-2:]):
        values.pop()
    if not values:
        return []
    given = set(re.findall(NUMBER, question))
    groups = [[values[0]]]
    for before, value in itertools.pairwise(values):
        if _are_listed(text[before.end : value.start], before, value, text) or _are_worded_alike(
            text, before, value
        ):
            groups[-1].append(value)
        else:
            groups.append([value])
    for group in reversed(groups):
        if re.search(r"[.!?]\s|\n", text[group[-1].end : groups[-1][0].start]):
            break
        start, end, _ = group[0]
        is_result = text[:start].rstrip().endswith(("=", "equals"))
        if len(group) > 1 or is_result or text[start:end].strip("$%") not in given:
            return _spans(group)
    return groups[-1][0].values


def _words(text: str, opening: str) -> list[Span]:
    """A few words that end the text, as in "Answer: even"."""
    start = max((match.end() for match in re.finditer(opening, text)), default=len(text))
    start, end = _stripped(text, start, len(text.rstrip().rstrip(".")))
    return [(start, end)] if re.fullmatch(r"(?:\(?[A-Za-z]++\)? ?){1,3}", text[start:end]) else []


def _values(text: str, start: int, end: int) -> Iterator[_Statement]:
    for match in _VALUE.finditer(text, start, end):
        first, last = _stripped(text, *match.span(match.lastgroup or 0))
        value = text[first:last]
        if not (value and (match.lastgroup or _IS_MATHS.search(value))) or _UNIT.fullmatch(value):
            continue
        # A calculation stands for its result. An equation in unknowns is an answer as it is.
        *working, result = re.split(r"=|≈|\\approx", value)
        if working and result.strip() and not _UNKNOWN.search(working[-1]):
            first = last - len(result.lstrip(" &"))
        yield _Statement(*match.span(), [(first, last)])


def _are_listed(between: str, before: _Statement, value: _Statement, text: str) -> bool:
    if len(between) <= _NEAR and _OFFER.search(between):
        return True
    # "x = 3" and "x = 4" are listed, but not one line of working and the next.
    sides = {text[one.start : one.end].rpartition("=")[0].strip() for one in (before, value)}
    is_working = any(re.search(r"\d|[-+*/]", side) for side in sides) and "_" not in "".join(sides)
    return not is_working and bool(_SEPARATOR.fullmatch(between))


def _are_worded_alike(text: str, before: _Statement, value: _Statement) -> bool:
    """As in "It is 17. It is 18." and "17 pens, 18 pens"."""
    lead = re.split(r"[.!?,;]\s|\n", text[max(before.start - 2 * _NEAR, 0) : before.start])[-1]
    rest = re.split(r"[.!?,;\n]", text[value.end : value.end + 2 * _NEAR])[0]
    if "=" in lead + text[before.start : value.end]:
        return False
    between, around = (
        re.findall(r"\w{2,}", part.lower()) for part in (text[before.end : value.start], f"{rest} {lead}")
    )
    return between == around


def _is_remark(text: str, before: _Statement, value: _Statement) -> bool:
    """Whether `value` stands in brackets that explain `before`, as in "18 pens (6 x 3)"."""
    between = text[before.end : value.start + 1]
    is_bracketed = re.fullmatch(r"[A-Za-z ]* \([^()\n]*", between) and ")" in text[value.start :]
    return bool(is_bracketed) and not _HEDGE.search(between)


def _stripped(text: str, start: int, end: int) -> Span:
    part = text[start:end]
    return start + len(part) - len(part.lstrip()), start + len(part.rstrip())
