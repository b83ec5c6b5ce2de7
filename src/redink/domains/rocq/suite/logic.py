"""Propositions, booleans and predicates."""

from functools import cache, partial
from typing import NamedTuple

from redink.domains.rocq.suite.kinds import Draw, Exercise, Kind, argument, variables

# A truth table over three variables is a byte, with a bit for each of their eight values.
_ALWAYS = 0xFF
_TABLES = {"a": 0xF0, "b": 0xCC, "c": 0xAA}
_AS_PROPOSITIONS = str.maketrans({"a": "P", "b": "Q", "c": "R"})


class _Formula(NamedTuple):
    text: str
    table: int
    is_joined: bool = False  # by a connective, so that it needs parentheses inside another

    @property
    def operand(self) -> str:
        return f"({self.text})" if self.is_joined else self.text


@cache
def _formulas(names: str, leaves: int, negations: int) -> list[_Formula]:
    """All with this many variables written, and at most this many negations."""
    if leaves == 1:
        found = [_Formula(name, _TABLES[name]) for name in names]
    else:
        found = [
            _Formula(f"{left.operand} {sign} {right.operand}", table, is_joined=True)
            for size in range(1, leaves)
            for left in _formulas(names, size, negations)
            for right in _formulas(names, leaves - size, negations - left.text.count("negb"))
            for sign, table in (("&&", left.table & right.table), ("||", left.table | right.table))
            if left.text != right.text
        ]
    negated = [f for f in found if f.text.count("negb") < negations]
    return found + [_Formula(f"negb {f.operand}", _ALWAYS ^ f.table) for f in negated]


@cache
def _equivalents(names: str, table: int) -> list[_Formula]:
    return [f for leaves in (2, 3) for f in _formulas(names, leaves, 1) if f.table == table]


def _implies(first: _Formula, second: _Formula) -> bool:
    """And neither side is constant, or the same as the other."""
    holds = not first.table & ~second.table
    return holds and first.table != 0 and second.table != _ALWAYS and first.text != second.text


def _tautology(draw: Draw) -> Exercise | None:
    # With no negation, what is true of truth tables has a constructive proof too.
    given, wanted = (draw.pick(_formulas("abc", draw.number(2, 3), 0)) for _ in range(2))
    body = (
        f"{given.text} -> {wanted.text}".replace("&&", "/\\").replace("||", "\\/").translate(_AS_PROPOSITIONS)
    )
    names = variables(body, "PQR")
    if not names or not _implies(given, wanted):
        return None
    return Exercise(f"forall {' '.join(names)} : Prop, {body}", "intros. tauto.")


def _by_cases(body: str, names: str, closing: str) -> Exercise | None:
    if variables(body, names) != list(names):
        return None
    binders = " ".join(names)
    return Exercise(f"forall {binders}, {body}", f"intros {binders}. destruct {', '.join(names)}; {closing}.")


def _boolean_identity(names: str, draw: Draw) -> Exercise | None:
    left = draw.pick(_formulas(names, draw.number(len(names), 3), 2))
    right = draw.pick(_equivalents(names, left.table) or [left])
    return _by_cases(f"{left.text} = {right.text}", names, "reflexivity") if _implies(left, right) else None


def _boolean_implication(draw: Draw) -> Exercise | None:
    names = draw.pick(("ab", "abc"))
    given, wanted = (draw.pick(_formulas(names, leaves, 1)) for leaves in (draw.number(2, 3), 2))
    if not _implies(given, wanted):
        return None
    return _by_cases(f"{given.text} = true -> {wanted.text} = true", names, "simpl; auto")


def _boolean_witness(draw: Draw) -> Exercise | None:
    formula = draw.pick(_formulas("abc", 3, 2))
    wanted = draw.pick(("true", "false"))
    if variables(formula.text, "abc") != list("abc"):
        return None
    witness = draw.pick(("a", "b", "negb a", "negb b"))
    value = _TABLES[witness[-1]] ^ (_ALWAYS if witness.startswith("negb") else 0)
    rows = _ALWAYS & ~(value ^ _TABLES["c"])  # those in which c is the witness
    if formula.table & rows != (rows if wanted == "true" else 0):
        return None
    proof = f"intros a b. exists {argument(witness)}. destruct a, b; reflexivity."
    return Exercise(f"forall a b, exists c, {formula.text} = {wanted}", proof)


def _chain(draw: Draw) -> Exercise:
    start, step, links = draw.number(0, 9), draw.number(2, 5), draw.number(1, 3)
    statement = (
        f"forall P : nat -> Prop, P {start} -> (forall n, P n -> P (n + {step})) -> P {start + links * step}"
    )
    steps = " ".join(f"apply (H {start + link * step})." for link in reversed(range(links)))
    return Exercise(statement, f"intros P H0 H. {steps} exact H0.")


def _counterexample(draw: Draw) -> Exercise:
    k, bound = draw.number(1), draw.number(2, 12)
    claim = draw.pick((f"n + {k} < {bound + k}", f"{k + 1} * n < {bound}", f"n + {k} <> {bound + k}"))
    return Exercise(f"~ (forall n, {claim})", f"intros H. specialize (H {bound}). lia.")


KINDS = {
    "tautology": Kind(_tautology, 1, 60, "It follows from the connectives alone."),
    "two_booleans": Kind(partial(_boolean_identity, "ab"), 1, 80, "Try both values of each boolean."),
    "three_booleans": Kind(partial(_boolean_identity, "abc"), 2, 60, "Try both values of each boolean."),
    "implication": Kind(_boolean_implication, 2, 60, "In each case the premise fails or the claim holds."),
    "counterexample": Kind(_counterexample, 2, 60, "Apply the claim to a number that refutes it."),
    "chain": Kind(_chain, 3, 60, "Step back from the goal to the known case."),
    "boolean_witness": Kind(_boolean_witness, 3, 40, "Choose the witness, then try every case."),
}
