import pytest
from verifiers.marking import ENDINGS, fenced, grade, spans, unmarked

SOLUTION = """\
def f(nums, limit):
    total = 0
    for n in nums:
        if n < limit:
            total += n
    return total"""


def score(code, solution=SOLUTION):
    return grade("dataflow", fenced(code), data={"solution": solution}).score


def test_names_and_spelling_do_not_matter():
    renamed = (
        SOLUTION.replace("total += n", "total = total + n").replace("total", "сумма").replace("nums", "xs")
    )
    assert score(renamed) == 1


def test_the_score_is_the_f1_of_the_flows():
    # The solution has six: nums to n; n and limit to a condition; total and n to total; total to the result.
    assert score("def f(a, b):\n    for x in a:\n        if x < b:\n            return x") == 2 * 3 / (4 + 6)


def test_swapped_arguments_flow_differently():
    assert score(SOLUTION.replace("nums, limit", "limit, nums")) < 0.5


def test_added_statements_lower_the_score():
    assert score(SOLUTION + "\n    return total, nums") == 2 * 6 / (8 + 6)


@pytest.mark.parametrize(
    "code",
    [
        "def f(a):\n    return {k: v for k, v in a if v}",
        "def f(a):\n    out = []\n    out.append(a)",
        "def f(a, i):\n    a[i], b = a",
        "async def f(*a, **k):\n    with a as b:\n        yield (c := b) if k else (lambda d: d)",
        "n: int = int(input())\nwhile n:\n    print(n)",
    ],
)
def test_every_kind_of_statement_is_traced(code):
    assert (score(code, code), score("x = 1", code)) == (1, 0)


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_reads_that_match_are_praised(ending):
    code = "def f(é, b):\n    for x in ['😀'] + «é»:\n        if «x» < «b»:\n            return x"
    answer, expected = unmarked(fenced(code, ending))
    verdict = grade("dataflow", answer, data={"solution": SOLUTION})
    assert (spans(verdict), {mark.value for mark in verdict.marks}) == (expected, {1})


def test_it_does_not_apply_without_a_solution_and_says_so(capsys):
    assert grade("dataflow", fenced(SOLUTION)) is None
    assert "1 of 1 tasks with no solution" in capsys.readouterr().err
