from functools import cache

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from steps import with_advantages
from tiny import make_tokenizer
from toy import TASKS

from redink import Mark, Verdict
from redink.config import with_defaults
from redink.learn.marks import marked_tokens
from redink.recipes import load_recipe
from redink.rollout.decoding import Decoder
from redink.rollout.episode import Episode, Turn

TOKENIZER = make_tokenizer()
WEIGHTS = {"tests": 1.0, "lint": 0.25, "harm": -0.5}


def episode(tokens, marks=(), score=0.0, opening=""):
    text, spans = Decoder(TOKENIZER).text([50], tokens)
    spans = [(start + len(opening), end + len(opening)) for start, end in spans]
    zeros = [0.0] * len(tokens)
    turn = Turn(start=1, answer=opening + text, spans=spans, logprobs=zeros, entropies=zeros, stop="end")
    verdict = Verdict(score=score, marks=marks)
    return Episode(task=TASKS[0], sample=0, tokens=[50, *tokens], turns=[turn], verdict=verdict)


def blame(start, end, value=-1.0, source="tests"):
    return Mark(start=start, end=end, value=value, source=source)


def encode(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


@given(
    st.lists(st.sampled_from(["def", " x", "\r\n", "é", "éx", "日", "😀", "    ", "):"]), min_size=1),
    st.data(),
)
def test_a_mark_lands_on_every_token_that_holds_one_of_its_bytes(pieces, data):
    text = "".join(pieces)
    start = data.draw(st.integers(0, len(text) - 1))
    end = data.draw(st.integers(start + 1, len(text)))
    tokens = encode(text)
    # Byte-level tokens are spelt with one character a byte, which gives their places independently.
    first, last, place, expected = len(text[:start].encode()), len(text[:end].encode()), 0, []
    for spelling in TOKENIZER.convert_ids_to_tokens(tokens):
        expected.append(-1.0 if place < last and place + len(spelling) > first else 0.0)
        place += len(spelling)
    assert marked_tokens(episode(tokens, [blame(start, end)]), WEIGHTS).tolist() == expected


def test_marks_follow_the_sampled_tokens_and_not_a_new_encoding():
    spelt_out = TOKENIZER.convert_tokens_to_ids(["d", "e", "f"])
    assert len(encode("def")) == 1
    assert marked_tokens(episode(spelt_out, [blame(1, 2)]), WEIGHTS).tolist() == [0, -1, 0]


@pytest.mark.parametrize(
    ("marks", "expected"),
    [
        ([blame(0, 2)], [0, 0, 0]),  # on the opening
        ([blame(1, 1)], [0, 0, 0]),
        ([blame(0, 3)], [-1, 0, 0]),
        ([blame(3, 3)], [0, -1, 0]),  # something is missing here
        ([blame(4, 4)], [0, 0, -1]),  # the text should not have ended
        ([blame(2, 4), blame(2, 3)], [-1, -1, 0]),
        ([blame(2, 3, source="lint"), blame(3, 4, 1.0, source="harm")], [-0.25, -0.5, 0]),
    ],
)
def test_where_marks_fall_and_what_they_weigh(marks, expected):
    assert marked_tokens(episode([*encode("ab"), 1], marks, opening="> "), WEIGHTS).tolist() == expected


@cache
def configured(overrides):
    return with_defaults(load_recipe({"model": "m", "data": "d", "kl": {"coef": 0}}, overrides))


def advantages(episodes, *overrides, values=None):
    config = configured(overrides)
    old_values = torch.tensor([v for e in episodes for v in (values or [0.0] * 999)[: len(e.positions)]])
    batch = with_advantages(episodes, [e.score for e in episodes], config, weights=WEIGHTS, values=old_values)
    return batch.split(batch.advantages)


@pytest.mark.parametrize("algorithm", ["grpo", "rloo", "ppo"])
@given(
    scores=st.lists(st.floats(0, 1), min_size=2, max_size=4),
    values=st.lists(st.floats(-3, 3), min_size=12, max_size=12),
    spans=st.lists(
        st.tuples(st.integers(1, 8), st.integers(1, 3), st.floats(-1, -0.05)), min_size=1, max_size=3
    ),
)
def test_a_blamed_span_is_below_both_neighbours_and_the_total_is_unchanged(algorithm, scores, values, spans):
    marks = [blame(start, start + length, value) for start, length, value in spans]
    group = [episode(encode("0123456789ab"), marks * (n == 0), score) for n, score in enumerate(scores)]
    dense = advantages(group, f"algorithm={algorithm}", "credit=dense", values=values)
    plain = advantages(group, f"algorithm={algorithm}", "credit=sequence", values=values)
    off = advantages(group, f"algorithm={algorithm}", "credit=dense", "credit.strength=0", values=values)

    blamed = {place for mark in marks for place in range(mark.start, mark.end)}
    for place in blamed:
        left = max(set(range(place)) - blamed)
        right = min(set(range(place, 12)) - blamed)
        assert dense[0][place] < min(dense[0][left], dense[0][right])
    assert float(dense[0].sum()) == pytest.approx(float(plain[0].sum()), abs=1e-4)
    assert all(map(torch.equal, dense[1:], plain[1:])) and all(map(torch.equal, off, plain))


@given(st.integers(0, 200), st.floats(-1, 1))
def test_a_tied_group_still_teaches_and_padding_earns_nothing(padding, value):
    assume(abs(value) > 0.01)
    group = [episode(encode("ab" + "#" * padding), [blame(0, 1, value)]), episode(encode("cd"))]
    padded, _ = advantages(group, "credit=dense")
    assert padded[0] * value > 0 > padded[1] * value
    assert float(padded.sum()) == pytest.approx(0, abs=1e-4)


def test_broadcast_pays_for_length():
    group = [episode(encode("a"), score=1.0), episode(encode("abc"), score=1.0)]
    short, long = advantages(group, "credit=broadcast", "advantage.scale=false")
    assert (short.tolist(), long.tolist()) == ([-1], [1, 1, 1])
    ppo = ("algorithm=ppo", "advantage.whiten=false", "advantage.lam=1")
    assert advantages(group, *ppo, "credit=broadcast")[1].tolist() == [3, 2, 1]
    assert advantages(group, *ppo, "credit=sequence")[1].tolist() == [1, 1, 1]


def test_the_example_credit_rule(request):
    group = [episode(encode("abcd"), [blame(1, 2)], score=0.0), episode(encode("ab"), score=1.0)]
    rule = f"credit.use={request.config.rootpath}/examples/credit_rule.py:stop_at_blame"
    blamed, clean = advantages(group, rule, "advantage.scale=false")
    assert (blamed.tolist(), clean.tolist()) == ([-0.5, -0.5, 0, 0], [0.5, 0.5])


@pytest.mark.parametrize(
    ("overrides", "rule"),
    [
        ([], "sequence"),
        (["credit.strength=0.3"], "dense"),
        (["credit.use=mine.py:rule"], "dense"),
        (["credit=broadcast", "credit.strength=0.3"], "broadcast"),
    ],
)
def test_a_strength_or_a_rule_of_ones_own_means_dense(overrides, rule):
    assert load_recipe("quickstart", overrides).credit.rule == rule
