import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st
from verifiers.marking import ENDINGS, fenced, grade, grade_all, spans, unmarked

from redink import InputError

PROGRAM = '''\
import math

@cache
def solve(nums: list[int], *rest) -> float:
    """Add them up, é."""
    total = {"a": 1e-3, 'b': 0x1F}  # a comment
    for n in nums:
        if n != 0 and n is not None:
            total["a"] += math.sqrt(n) + \\
                len(f"{n:>3}\\n")
        else:
            continue
    try:
        return [x for x in nums if x][-1]
    except IndexError:
        return ...
'''


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize(
    "code",
    [
        "def f(a):\n    return a +«*» 2",
        "def f(a):\n    return '日本語😀' + a «$» 2",
        "def f(данные):\n    return данные + «)»",
        "def f(a):\n    s = '''é\n😀😀''' + «/» 2",
        "def f(a):\n    s = '\u2028\x0c\x85' + «/» 2",
        "def f(a):\n    return [«'é😀'\n        a»]",
        "def f(a):\n    return 'é' + «(»a + 1",
        "def f(a):\n    return 'é' + «“»a”",
        "def f(a):\n    return 'é' + «'😀 a»\n    pass",
        "def f(a):\n    b = 1\n«      »return b",
        "def f(a):\n    b = 1\n«  »return b",
        "def f(a):\n«return» a",
        "x = '😀'; «return x»",
        "def f(é, «é»):\n    return 1",
        "def f(a):\n    return 'é' + «b'é'»",
        "def f(a):\n    return 'é' + «'\\N{nothing}'» + a",
        "def f(a):\n    return 'é«\0»'",
        "def f(a):\n    return 'é«\ud83d»'",
        "def f(a):\n    return a «+»",
    ],
)
def test_the_mark_is_where_the_program_goes_wrong(code, ending):
    answer, expected = unmarked(fenced(code, ending))
    verdict = grade("syntax", answer)
    assert (verdict.score, verdict.status, spans(verdict)) == (0, "error", expected)
    assert verdict.marks[0].value == -1


def test_a_missing_colon_is_marked_on_the_line_break_in_its_place():
    assert spans(grade("syntax", "def é(a)\n    return a", is_program=True)) == [(8, 9)]


def test_an_error_in_an_f_string_is_marked_inside_its_field():
    answer, [(start, end)] = unmarked(fenced("def f(a):\n    return f'é {a} «{a +* 2}» 😀' + a"))
    [mark] = grade("syntax", answer).marks
    assert start <= mark.start <= answer.index("*") < mark.end <= end


@given(st.text(st.characters(exclude_characters="\0\r\n'\\`«»", codec="utf-8")), st.sampled_from(ENDINGS))
def test_the_column_is_exact_after_any_text(text, ending):
    answer, expected = unmarked(f"a = '{text}'{ending}b = '{text}' «?» 1{ending}")
    assert spans(grade("syntax", answer, is_program=True)) == expected


def test_a_valid_program_cut_anywhere_is_never_called_wrong():
    answers = [f"```python\n{PROGRAM[:end]}" for end in range(len(PROGRAM))]
    verdicts = grade_all("syntax", answers, truncated=True)
    wrong = [a for a, v in zip(answers, verdicts, strict=True) if v.status not in ("passed", "truncated")]
    assert wrong == []
    assert not any(verdict.marks for verdict in verdicts)


@pytest.mark.parametrize(
    "answer",
    [
        "```python\ndef f(a):\n    b = a +* 2\n    return (b +",
        "```python\ndef f(a):\n    b = (a\n    return b +",
        "```python\ndef f(a):\n    return a +* (2 +",
        "```python\ndef f(a):\n    return (a +\n```\nThis func",
        "```python\nreturn 1\nx = 2",
    ],
)
def test_an_error_before_the_cut_is_still_an_error(answer):
    verdict = grade("syntax", answer, truncated=True)
    assert verdict.status == "error" and len(verdict.marks) == 1


def test_an_unfinished_program_that_was_not_cut_off_is_wrong():
    assert grade("syntax", "```python\ndef f(a):\n    return (a +").status == "error"


def test_warnings_do_not_change_the_grade():
    with warnings.catch_warnings(action="error"):
        assert grade("syntax", fenced("def f(a):\n    return a is 1 or '\\d'")).score == 1


def test_a_whole_program_may_start_with_a_byte_order_mark():
    assert grade("syntax", "\ufeffx = 1\n", is_program=True).passed


def test_the_blocks_are_those_that_the_tests_run():
    data = {"tests": ["assert f(1) == 1"], "entry_point": "f"}
    blocks = "def g(a):\n    return «b»", "def f(a):\n    return g(a) + «c»", "f(d"
    answer, undefined = unmarked("\n".join(map(fenced, blocks)))
    assert grade("syntax", answer, data=data).passed
    assert grade("format", answer, data=data).passed
    assert spans(grade("lint", answer, data=data)) == undefined


def test_an_option_is_refused():
    with pytest.raises(InputError, match="Remove 'strict'"):
        grade("syntax", "", options={"strict": True})
