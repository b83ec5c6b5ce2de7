import pytest
from verifiers.marking import ENDINGS, fenced, grade, grade_all, spans, unmarked

from redink import InputError

LAYOUT = {"layout": "<think>...</think><answer>...</answer>"}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize(
    "text",
    [
        " <think>é😀\n</think>\n\n<answer>4</answer>\n",
        "«Sure,» <think>a</think><answer>4</answer>",
        "<think>é😀</think>\n«答案» <answer>4</answer>",
        "<think>\n«</think>» <answer>4</answer>",
        "<think>é😀</think><answer>4</answer>\n«and more»\n",
        "<think>é😀</think><answer>4«2»\n",
        "<think>é😀</think«>»",
    ],
)
def test_the_mark_is_where_the_layout_breaks(text, ending):
    answer, expected = unmarked(text.replace("\n", ending))
    verdict = grade("format", answer, options=LAYOUT)
    assert (spans(verdict), verdict.score) == (expected, 0 if expected else 1)


def test_a_cut_answer_is_told_from_a_wrong_one():
    whole = "<think>a</think>\n<answer>4</answer>"
    answers = [whole[:end] for end in range(len(whole))] + ["Sure"]
    *cut, wrong = grade_all("format", answers, options=LAYOUT, truncated=True)
    assert ({verdict.status for verdict in cut}, wrong.status) == ({"truncated"}, "wrong")


def test_a_layout_may_begin_and_end_with_free_text():
    answers = ["So. Final answer: 4", "So. Final answer:", "So. 4"]
    assert [v.score for v in grade_all("format", answers, options={"layout": "... Final answer: ..."})] == [
        1,
        0,
        0,
    ]


def test_an_early_use_of_the_next_word_does_not_end_the_free_text():
    assert grade(
        "format", "Final step: add. Final answer: 4", options={"layout": "... Final answer: ..."}
    ).passed


@pytest.mark.parametrize(
    "text", [fenced("x = 1"), fenced("x = (", "\r\n"), "«x» = 1", "```python\nx = 1«2»\n"]
)
def test_the_default_layout_is_a_closed_code_fence(text):
    answer, expected = unmarked(text)
    verdict = grade("format", answer)
    assert (spans(verdict), verdict.score) == (expected, 0 if expected else 1)


@pytest.mark.parametrize("layout", ["", "<answer>", "... ..."])
def test_a_layout_needs_separate_places_for_text(layout):
    with pytest.raises(InputError, match="layout needs"):
        grade("format", "", options={"layout": layout})
