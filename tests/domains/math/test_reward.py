import itertools

import pytest

from redink.config import SandboxConfig
from redink.core.records import Attempt, Task
from redink.domains.math.arithmetic import false_steps
from redink.domains.math.extraction import final_answer
from redink.domains.math.reward import MathVerifier


@pytest.fixture(scope="module")
def verifier():
    verifier = MathVerifier(SandboxConfig(workers=1, timeout=2))
    yield verifier
    verifier.close()


@pytest.fixture(scope="module")
def grade(verifier):
    def grade(gold, answer, **keys):
        task = Task(id="t", prompt="A shop sells 6 a day. How many in 3 days?", data={"answer": gold})
        return verifier.grade([Attempt(task=task, answer=answer, **keys)])[0]

    return grade


RIGHT = {
    "18": [
        r"So $\boxed{18}$.",
        r"\boxed{\$18.00}",
        r"\boxed{18 \text{ pens}}",
        r"\boxed{\textbf{18}}",
        r"\boxed{x = 18}",
        r"$\boxed 18$",
        r"I will use \boxed{}. It is \boxed{\frac{36}{2}}",
        "6 * 3 = <<6*3=18>>18\n#### 18",
        "#### 1. Multiply\nWe get 18.",
        "#### 18 pens\n\nThat took 2 steps.",
        "<answer>\n18\n</answer>",
        "<answer>It sells 18 pens.</answer>",
        r"<answer>\boxed{18}</answer>",
        "**Answer:** 18",
        "Answer: $18$\nI checked it 2 times.",
        "The answer is 18, because 9 pairs are sold.",
        "18",
        "It sells **18** pens in 3 days.",
        "It costs $6 a day, so $18 in all.",
        "6 + 6 = 12\n12 + 6 = 18",
        "\\[ 6 \\times 3 = 18 \\]",
        "6 x 3 = 18 pens",
        "Answer: 2*(3*(1+2))",
        r"\boxed{18}. Let us check our answer: 18 / 3 = 6.",
        "x / 3 = 6\nx = <<18=18>>18",
        r"$\boxed{18} \pmod{20}$",
        "\\boxed{18}\n\nThe answer is 18.\n#### 18.0",
        r"\boxed{17}. Wait, I miscounted. \boxed{18}",
        r"\boxed{17}. That is wrong: the answer is 18.",
        "The answer is 17. No, sorry, the answer is 18.",
        r"Two days give \boxed{12}, and three give 12 + 6 = \boxed{18}",
        r"It is $\boxed{18}$, which holds when $x = 2$ and $y = 9$.",
        r"$\boxed{18}\text{ cm}^2$",
        r"$\boxed{18}$. Alternatively, 2 rows of nine will do.",
        "It pays 6 * 3 = $<<6*3=18>>18.",
        "\\boxed{18}\n\n2 more things to note.",
        r"\boxed{18 pens}",
        "\\boxed{18" + " " * 1900 + "pens}",
        r"\boxed{\text{Total: 18 pens}}",
        r"\boxed{\textbf{(B)}\ 18}",
        r"\boxed{1.5 \text{ dozen}}",
        '{"answer": 18, "confidence": 0.9}',
        "It sells 18 pens (9 pairs).",
        "It is 18, not 17.",
        r"\boxed{17}. Wait, that is wrong. It is 18.",
        r"\boxed{18}. Wait, let me check: 18 / 3 = 6.",
        r"Day 1: \boxed{6}. Day 2: \boxed{12}. Total: \boxed{18}",
        "Total = 6 + 12\nTotal = 18",
    ],
    "1,250": ["1250", "It is $1,250.", r"\boxed{1{,}250}", r"\boxed{1,\!250}", "#### 1 250"],
    "\uff11\uff12": ["12"],
    "-3": ["It is -3.", "Answer: \u22123", "x = -3", "It is \u20133."],
    "7 pens": ["7"],
    "1{,}5": ["1.5"],
    r"\frac{3}{2}": ["1.5", "It is 3/2.", r"The answer is \dfrac32", "1 1/2 cups", r"\boxed{1.5} or 3/2"],
    r"2\sqrt{2}": [r"\boxed{\sqrt8}", "Answer: 2√2", "<answer>2*sqrt(2)</answer>"],
    "3, 4": [r"\boxed{4, 3}", r"\boxed{3} and \boxed{4}", "x = 3 or x = 4", "3 or 4", r"\boxed{\{3,4\}}"],
    "(1, -2)": [r"\boxed{\left(1,-2\right)}", "The point is (1, -2)."],
    r"[2, \infty)": [r"\boxed{x \ge 2}", r"Answer: [2, \infty)"],
    "y = 2x + 1": ["The line is $y = 1 + 2x$."],
    "x^2 - 1": ["The answer is (x-1)(x+1)."],
    r"\text{east}": [r"\boxed{East}", "Answer: east", "She walks 2 miles.\nAnswer: east"],
    r"\text{(B)}": [
        r"\boxed{B}",
        "The answer is (B).",
        r"\boxed{\text{(B) } 7}",
        "3 + 4 = 7\nAnswer: B) 7",
        "3 + 4 = 7. The answer is B.",
    ],
    r"25\%": ["It is 25%.", "0.25", r"\boxed{25}"],
    1e-07: ["0.0000001", "Answer: 1e-7"],
}
WRONG = {
    "18": [
        r"\boxed{17} \boxed{18}",
        "\\boxed{18}\n\\boxed{19}",
        r"It may be \boxed{17}. So maybe \boxed{18}.",
        r"\boxed{17 \text{ or } 18}",
        r"\boxed{18 \text{ or maybe 19}}",
        r"\boxed{18 \text{ (19)}}",
        r"\boxed{18} or 19",
        "$\\boxed{18}$ or $19$",
        "\\boxed{18}\nOr perhaps 19.",
        r"\boxed{17, 18}",
        r"Final answer: \boxed{17}. Final answer: \boxed{18}.",
        r"$\boxed{18} \text{ or } 19$",
        r"\boxed{18}, 19, 20",
        r"\boxed{9^9^9^9}",
        r"\boxed{8 10}",
        r"\boxed{3 \quad 6}",
        r"\boxed{\pm 18}",
        "#### 17\n#### 18",
        "#### 18 19",
        "<answer>17</answer><answer>18</answer>",
        "<answer>17 or 18</answer>",
        "<answer>18</answer> \\boxed{19}",
        "17 or 18",
        "The answer is 17. If that's wrong, then 18.",
        "It's 17, unless it's 18.",
        "I'd go with 17, though I can't rule out 18.",
        "It is 17 pens, or perhaps 18 pens.",
        "The answer is 18 or 19.",
        "The answer is 17. The answer is 18.",
        "Final answer: 17\nFinal answer: 18",
        "It is between 17 and 18.",
        "15 16 17 18",
        "15, 16, 17, 18",
        "16\n17\n18",
        "- 17\n- 18",
        " ".join(map(str, range(200, 17, -1))),
        r"\boxed{18}. Wait, it is \boxed{17}.",
        r"We get 18. \boxed{17}",
        "-18",
        "180",
        "1.18",
        r"\boxed{18x}",
        r"\boxed{18 \text{ million}}",
        r"\boxed{18 \text{ hundred}}",
        r"\boxed{18 squared}",
        r"\boxed{18} (or 19)",
        r"\boxed{18}. If not, 19.",
        r"\boxed{18}. It could also be 19 pens in all.",
        r"\boxed{18}. Wait, that is wrong. It is 19.",
        r"\boxed{16}, no, \boxed{17}, no, \boxed{18}",
        "It is 17. It is 19. It is 18.",
        "17 pens, 19 pens, 18 pens",
        "17? 19? 18?",
        "Guess 1: 17\nGuess 2: 18",
        "A) 17\nB) 18",
        r"\boxed{?? \frac{36}{2} ??}",
    ],
    "3, 4": [r"\boxed{3}", r"\boxed{3, 4, 5}"],
    "(1, -2)": [r"\boxed{(-2, 1)}"],
    r"[2, \infty)": [r"\boxed{(2, \infty)}"],
    r"\text{east}": [r"\boxed{seat}", "Answer: east or west"],
    "B": [r"\boxed{(B) or (C)}", "Answer: (B) 7 or (C) 8", "The answer is (B) or (C)."],
    r"\frac{1}{300!}": [r"\boxed{\frac{1}{301!}}"],
    r"10^{-8}": [r"\boxed{0.0}"],
}


def cases(table):
    return [(gold, answer) for gold, answers in table.items() for answer in answers]


@pytest.mark.parametrize(("gold", "answer"), cases(RIGHT), ids=lambda value: str(value)[:50])
def test_a_right_answer_is_paid(grade, gold, answer):
    verdict = grade(gold, answer)
    assert (verdict.status, verdict.score) == ("passed", 1)


@pytest.mark.parametrize(("gold", "answer"), cases(WRONG), ids=lambda value: value[:50])
def test_wrong_answers_and_guesses_are_not(grade, gold, answer):
    verdict = grade(gold, answer)
    assert (verdict.status, verdict.score) == ("wrong", 0)


def asked(verifier, question, gold, answer):
    return verifier.grade(
        [Attempt(task=Task(id="t", prompt=question, data={"answer": gold}), answer=answer)]
    )[0]


@pytest.mark.parametrize(
    ("question", "gold", "copy", "worked"),
    [
        ("What is 12 * 13?", "156", r"13 \times 12 + 0", r"12 \cdot 13 = 156"),
        ("Add 14 to 7.", "21", "7 + 14", r"21 \text{ cm}^2"),
        ("Find $x^2 + 1$ for $x = 3$.", "10", "3^2 + 1", "10"),
        (r"Simplify $\sqrt{50}$.", r"5\sqrt2", r"\sqrt{50}", r"\frac{10}{\sqrt{2}}"),
        (r"Reduce $\frac{6}{8}$.", r"\frac34", "6/8", "0.75"),
        (r"Rationalize $\frac{2}{\sqrt7}$.", r"\frac{2\sqrt7}{7}", r"2/\sqrt{7}", r"\frac27\sqrt{7}"),
        ("Write 0.125 as a fraction.", r"\frac18", "0.125", "1/8"),
        ("Factor $x^2 - 4$.", "(x-2)(x+2)", "-4 + x^2", "(x+2)(x-2)"),
        ("Expand $(x+3)^2$.", "x^2+6x+9", "(x+3)^2", "9 + 6x + x^2"),
        ("How many subsets has a set of 10?", "1024", None, "2^{10}"),
        ("She keeps 25% and 6 of 10. What share?", "25", None, r"25\%"),
    ],
)
def test_the_checker_does_not_do_the_problems_work(verifier, question, gold, copy, worked):
    assert asked(verifier, question, gold, f"\\boxed{{{worked}}}").passed
    if copy:
        verdict = asked(verifier, question, gold, f"\\boxed{{{copy}}}")
        assert (verdict.score, verdict.message) == (0, f"the answer is not worked out; expected {gold}")


@pytest.mark.parametrize("gold", ["1,5", "0,500", "1.234,5", "1.000.000"])
def test_a_gold_answer_that_may_have_a_decimal_comma_is_the_tasks_fault(grade, gold):
    verdict = grade(gold, gold)
    assert verdict.caused_by == "task" and "ambiguous" in verdict.message


def test_it_is_a_list_where_the_problem_asks_for_one(verifier):
    assert asked(verifier, "Find all roots.", "1,5", "5 and 1").passed


def test_an_answer_that_never_evaluates_gets_0_and_the_next_is_graded(grade):
    verdict = grade("18", r"\boxed{9^{9^{9^9}}}")
    assert (verdict.score, verdict.status) == (0, "timeout")
    assert grade("18", r"\boxed{2 \cdot 3^2}").passed


def test_an_answer_is_not_run_as_code(grade, tmp_path):
    assert grade("18", f"\\boxed{{open('{tmp_path}/made', 'w') and 18}}").score == 0
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("gold", [r"\frac{1}{", "", "N/A", "it depends on the weather", ["1", "2"], {"a": 1}])
@pytest.mark.parametrize("answer", ["18", ""])
def test_a_gold_answer_that_cannot_be_read_is_the_tasks_fault(grade, gold, answer):
    verdict = grade(gold, answer)
    assert (verdict.status, verdict.caused_by) == ("fault", "task")


def test_a_cut_off_text_counts_only_with_a_closed_answer(grade):
    assert grade("18", "The answer is 18", truncated=True).status == "truncated"
    assert grade("18", r"\boxed{18", truncated=True).status == "truncated"
    assert grade("18", r"\boxed{18}. To see why", truncated=True).passed
    assert grade("18", "I have no idea what to do.").status == "no_answer"


def test_millions_count_unless_the_question_is_in_millions(verifier, grade):
    assert grade("2,500,000", "It costs $2.5 million.").passed
    task = Task(id="t", prompt="How many millions is it?", data={"answer": "2.5"})
    assert verifier.grade([Attempt(task=task, answer="It costs $2.5 million.")])[0].passed


def test_marks_lie_on_the_answer_and_on_false_steps(grade):
    answer = r"First 6 + 6 = 13. Then 6 * 3 = 18, so \boxed{18}."
    verdict = grade("18", answer)
    marks = [(answer[mark.start : mark.end], mark.value) for mark in verdict.marks]
    assert (verdict.score, marks) == (1, [("6 + 6 = 13", -1), ("18", 1)])
    assert verdict.marks[0].message == "6 + 6 is 12"


def test_steps_with_labels_and_units_and_in_a_cut_off_text(grade):
    answer = "Total = 70 + 6\nTotal = 75\nSo 7 pens + 6 pens = 12 pens.\nThen 60 + 60 = 12"
    verdict = grade("18", answer, truncated=True)
    assert [mark.message for mark in verdict.marks] == ["70 + 6 is 76", "7 + 6 is 13"]


def test_plain_numbers_get_math_verifys_verdicts(verifier):
    numbers = ["0", "-7", "7.00", "7", "1,000", "1000", "0.3333333", "0.333333", "0.33"]
    pairs = [(gold, [answer]) for gold, answer in itertools.combinations(numbers, 2)]
    statuses = verifier._comparer.compare(pairs)
    assert statuses == verifier._comparer.compare_confined(pairs)
    assert statuses.count("passed") == 3


@pytest.mark.parametrize(
    "step",
    [
        "7 * 8 = 54",
        "7 x 8 = 54",
        "$1,200 - $300 = $800",
        r"\frac{1}{2} + \frac{1}{3} = \frac{2}{5}",
        r"3 \times (2 + 2) = 8",
        "2^3 = 6",
        "70 + 6\n= 75",
        "70 + 6 \\\\\n&= 75",
        "10 / 4 = 2.7",
        "20% * 50 = 12",
        "9 - 2 = <<9-2=6>>6",
    ],
)
def test_a_false_step_is_marked(step):
    text = f"We see that {step} in all.\nDone."
    assert [text[mark.start : mark.end] for mark in false_steps(text)] == [step]


@pytest.mark.parametrize(
    "text",
    [
        "10 / 3 = 3.33",
        "10 / 3 = 4 buses",
        "2 + 3 = 5 * 2 = 10",
        "x + 1 + 2 = 10",
        "2x - 3 + 1 = 10",
        "5 pens + 3 + 2 = 10",
        "half of 8 + 2 = 6",
        "1 1/2 * 2 = 3",
        "5 / 20 * 100 = 25%",
        "80 - 25% = 60",
        "500,000 * 4 = 2 million",
        "3:30 + 1 = 4:30",
        "3 + 4 = 2 (mod 5)",
        "17 / 5 = 3 remainder 2",
        r"\sqrt{9} + 1 + 1 = 5",
        "1/2 / 1/4 = 2",
        "1 / 0 = 5",
        "$50x 10/100 = $5",
        r"\log_x 10^2 = 2 \log_x 10",
        "2 hours + 30 minutes = 150 minutes",
        "9^9^9^9 = 1",
    ],
)
def test_a_step_that_may_be_true_is_not(text):
    assert false_steps(text) == []


@pytest.mark.parametrize(
    "unit", ["\\boxed{", "<answer>", "#### ", "1 ", "1+", "(", "$", "A:", " ", "1=", "{"]
)
def test_a_long_repeated_text_is_read_to_its_end(unit):
    text = unit * 20_000 + "\nFinally: \\boxed{5}"
    assert text[slice(*final_answer(text)[-1])] == "5"
    assert false_steps(text) == []
