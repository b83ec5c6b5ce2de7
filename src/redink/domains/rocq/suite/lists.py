"""Facts about lists that follow by rewriting with the library's lemmas."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from redink.domains.rocq.suite.kinds import Draw, Exercise, Kind, argument, linear, variables

_NAMES = "abc"


class _Term(NamedTuple):
    head: str  # a variable, "++", or a function of one list
    parts: tuple["_Term", ...] = ()

    def __str__(self) -> str:
        if self.head == "++":
            left, right = self.parts
            return f"{argument(str(left)) if left.head == '++' else left} ++ {right}"
        return " ".join([self.head, *(argument(str(part)) for part in self.parts)])

    def leaves(self) -> list[str]:
        return [name for part in self.parts for name in part.leaves()] if self.parts else [self.head]


def _term(draw: Draw, heads: Sequence[str], size: int) -> _Term:
    """With `size` operations."""
    if size == 0:
        return _Term(draw.pick(_NAMES))
    head = draw.pick(heads)
    left = draw.number(0, size - 1)
    sizes = (left, size - 1 - left) if head == "++" else (size - 1,)
    return _Term(head, tuple(_term(draw, heads, part) for part in sizes))


def _rewrites(term: _Term, lemmas: Mapping[str, str]) -> str:
    """The lemmas that take the term apart from the outside in. `!` repeats one for as long as it applies."""
    steps, pending = [], [term]
    while head := next((part.head for part in pending if part.parts), None):
        uses = 0
        while found := next((part for part in pending if part.head == head), None):
            pending.remove(found)
            pending += found.parts
            uses += 1
        direction, _, lemma = lemmas[head].rpartition(" ")
        steps.append(f"{direction} {'!' * (uses > 1)}{lemma}".strip())
    return f"rewrite {', '.join(steps)}."


def _for_all_lists(body: str, proof: str) -> Exercise | None:
    names = variables(body, _NAMES)
    return Exercise(f"forall {' '.join(names)} : list nat, {body}", f"intros. {proof}") if names else None


def _length(sizes: Sequence[int], draw: Draw) -> Exercise | None:
    lemmas = {"++": "app_length", "rev": "rev_length", "map S": "map_length", "map pred": "map_length"}
    term = _term(draw, ("++", "++", "rev", "rev", draw.pick(("map S", "map pred"))), draw.pick(sizes))
    counts = sorted(Counter(term.leaves()).items(), reverse=draw.pick((False, True)))
    total, k = linear(*((count, f"length {name}") for name, count in counts)), draw.number(1)
    claim = draw.pick((f"length ({term}) = {total}", f"length ({term}) < {total} + {k}"))
    return _for_all_lists(claim, f"{_rewrites(term, lemmas)} lia.")


def _sum(draw: Draw) -> Exercise | None:
    j, k = draw.number(1), draw.number(1)
    claim = draw.pick(
        (
            f"list_sum (a ++ [{j}; {k}]) = list_sum a + {j + k}",
            f"list_sum (a ++ {j} :: b) < list_sum b + list_sum a + {j + k}",
        )
    )
    return _for_all_lists(claim, "rewrite list_sum_app. simpl. lia.")


def _member(draw: Draw) -> Exercise | None:
    term, k = _term(draw, ("++", "++", "rev"), draw.number(2, 3)), draw.number(0)
    rewrites = _rewrites(term, {"++": "in_app_iff", "rev": "<- in_rev"})
    return (
        _for_all_lists(f"In {k} a -> In {k} ({term})", f"{rewrites} auto.") if "a" in term.leaves() else None
    )


def _spread(term: _Term, *, backwards: bool = False) -> list[str]:
    """The variables that `term` strings together, each reversed or not."""
    if not term.parts:
        return [f"rev {term.head}" if backwards else term.head]
    backwards ^= term.head == "rev"
    parts = term.parts[::-1] if backwards else term.parts
    return [piece for part in parts for piece in _spread(part, backwards=backwards)]


def _reversal(draw: Draw) -> Exercise | None:
    term = _term(draw, ("++", "rev"), draw.number(2, 4))
    spread = " ++ ".join(_spread(term))
    if "rev (" not in str(term):
        return None
    rules = "?rev_involutive, ?rev_app_distr, <- ?app_assoc"
    return _for_all_lists(f"{term} = {spread}", f"repeat rewrite {rules}. reflexivity.")


KINDS = {
    "length": Kind(partial(_length, (1, 2)), 1, 80, "Rewrite with the lemma for each operation's length."),
    "sum": Kind(_sum, 1, 60, "The sum of two joined lists is the sum of their sums."),
    "longer_length": Kind(partial(_length, (3,)), 2, 70, "Rewrite the lengths from the outside in."),
    "member": Kind(_member, 2, 70, "Turn membership of the whole into membership of a part."),
    "longest_length": Kind(partial(_length, (4, 5)), 3, 50, "Rewrite the lengths from the outside in."),
    "reversal": Kind(_reversal, 3, 60, "Push each reversal down to the variables."),
}
