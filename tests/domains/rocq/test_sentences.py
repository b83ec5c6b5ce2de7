import pytest
from hypothesis import given
from hypothesis import strategies as st

from redink.domains.rocq.scripts import find_script
from redink.domains.rocq.sentences import split_sentences
from redink.domains.rocq.theorems import read_theorem, up_to_renaming


@pytest.mark.parametrize(
    "sentences",
    [
        ["apply Nat.add_comm.", "exact 1.5.", "exact 1.", "destruct p.(fst)."],
        ['idtac "a. ""b"". (*".', "auto."],
        ['simpl (* a. (* b. *) "*). " *) in H.', "auto."],
        ["-", "--", "+", "***", "{", "auto.", "}", "-", "simpl in *."],
        ["2: {", "[goal]: {", "1-2, 4: auto.", "all: exact {| a := 1 |}.", "1 (* one *) : {"],
        ["split; [auto.. | idtac].", "split...", "exact [1; .. 2]."],
    ],
)
@pytest.mark.parametrize("between", [" ", "\r\n", "\t(* Qed. *)\n"])
def test_sentences_end_where_the_prover_ends_them(sentences, between):
    source = between.join(sentences)
    found = list(split_sentences(source))
    assert [source[s.start : s.end] for s in found] == sentences
    assert not any(s.flaw for s in found)


@pytest.mark.parametrize(
    ("source", "flaw"),
    [
        ("auto. lia", "full stop"),
        ("auto. lia.(* a token, and no comment *)", "full stop"),
        ("auto. lia.\u00a0", "full stop"),
        ('auto. idtac "a.', "string"),
        ('auto. (* " *)', "string"),
        ("auto. (* (* *) lia.", "comment"),
        ("auto. (*) lia.", "comment"),
    ],
)
def test_what_is_not_closed_is_named(source, flaw):
    first, last = split_sentences(source)
    assert (first.text, last.start) == ("auto.", 6) and flaw in last.flaw


@given(st.lists(st.sampled_from([*'.(*)"{}-: \na1', "(*", "*)", ". "])).map("".join))
def test_sentences_keep_their_places(source):
    at = 0
    for sentence in split_sentences(source):
        assert at <= sentence.start < sentence.end <= len(source)
        assert all(a in (b, " ") for a, b in zip(sentence.text, source[sentence.start :], strict=False))
        at = sentence.end


@pytest.mark.parametrize(
    "answer",
    [
        "auto.",
        "<think>Try <proof>lia.</proof> first</think>\n<proof>\nauto.\n</proof> Done.",
        "<proof>auto.",
        "Here:\r\n```coq\r\nauto.\r\n```\r\nIt prints\n```\nNo more goals.\n```",
        "<proof>\n```rocq\nauto.\n```\n</proof>",
        "```lean\nsimp\n```\n```Coq\nauto.",
    ],
)
def test_the_proof_is_found(answer):
    assert answer[slice(*find_script(answer))].strip() == "auto."


def test_reasoning_that_never_ends_holds_no_proof():
    answer = "<think>auto."
    assert answer[slice(*find_script(answer))] == ""


def test_theorems_are_the_same_up_to_renaming():
    def key(code):
        return up_to_renaming(read_theorem(code))

    first = key("Require Import Lia. Theorem a : forall n m, n + 1 <= m -> exists k, k < m. Proof.")
    assert first == key("Lemma b: forall x y,\n x+1 <= y -> exists z, z < y.")
    assert first != key("Lemma b : forall x y, x + 1 <= y -> exists z, z < x.")
    assert first != key("Lemma b : forall x y, x + 2 <= y -> exists z, z < y.")
