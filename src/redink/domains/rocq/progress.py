"""How much of a theorem an unfinished proof has proved.

The theorem is worth 1. A tactic that only takes the statement apart shares a goal's worth among the cases
that it makes, and a case earns its worth once nothing of it is left. Any other tactic could have made up a
goal, as `assert True` does, so all that it leaves stays one case. Steps as such earn nothing.
"""

import re
from dataclasses import dataclass

from redink.domains.rocq.prover import Goal, State
from redink.domains.rocq.theorems import NAME, bound_names

_MAX_DEPTH = 3  # a number can be split into cases without end
_NAMES = rf"{NAME}(?:\s*,\s*{NAME})*"
_PATTERNS = r"(?:[\w'\s\[\]|()?*&=]|->|<-)*"  # no `,` or `%`, which could bring in a term
_WHERE = rf"(?:\s+in\s+(?:\*|{_NAMES}))?"
# `case`, `inversion` and `eqn:` keep what they split, and splitting it again makes cases that are absurd.
_TAKES_APART = re.compile(
    rf"(?:repeat\s+)?(?:split|constructor)|left|right|subst|(?:intros?|simpl|cbn|unfold)\b[^%]*"
    rf"|(?:induction|destruct)\s+(?P<split>{_NAMES})(?:\s+as\b{_PATTERNS})?(?:\s+in\s[\w'\s|*-]*)?"
    rf"|(?:apply|rewrite)\s+(?:<-\s*|->\s*)?(?P<used>{_NAMES}){_WHERE}"
)
_BRINGS_MORE = re.compile(r"\b(?:using|with|by)\b|\|\||\+")


@dataclass
class _Case:
    worth: float
    goals: set[str]
    depth: int  # how often the theorem was split to get here


def share_proved(state: State) -> float:
    """From 0 to less than 1. With no goal left and no proof, as after `exact_no_check`, it is 0."""
    if not state.goals.all:
        return 0.0
    states = [state]
    while states[-1].parent is not None:
        states.append(states[-1].parent)
    before = states.pop()
    cases = [_Case(1.0, {goal.id for goal in before.goals.all}, 0)]
    for after in reversed(states):
        cases, before = _after_step(cases, before, after), after
    return sum(case.worth for case in cases if not case.goals)


def _after_step(cases: list[_Case], before: State, after: State) -> list[_Case]:
    old, new = ({goal.id: goal for goal in state.goals.all} for state in (before, after))
    gone, made = old.keys() - new.keys(), new.keys() - old.keys()
    tactic = after.step.written.text.rstrip(". ") if after.step else ""
    if "_no_check" in tactic:  # what it closes is not checked until `Qed`
        return [_Case(1.0, {"unchecked"}, _MAX_DEPTH)]
    touched = [case for case in cases if case.goals & gone]
    others = [case for case in cases if not case.goals & gone]
    if not made or not touched:
        return others + [_Case(case.worth, case.goals - gone, case.depth) for case in touched]
    worth, depth = sum(case.worth for case in touched), touched[0].depth
    if len(gone) == 1 and depth < _MAX_DEPTH and _takes_apart(tactic, old[min(gone)], len(made)):
        return others + [_Case(worth / len(made), {goal}, depth + (len(made) > 1)) for goal in sorted(made)]
    left = {goal for case in touched for goal in case.goals} - gone
    return [*others, _Case(worth, left | made, _MAX_DEPTH)]


def _takes_apart(tactic: str, goal: Goal, made: int) -> bool:
    """Whether it names nothing but the goal's own variables and hypotheses."""
    declared = " ".join(hypothesis.partition(":")[0] for hypothesis in goal.hypotheses)
    own = {*re.findall(NAME, declared), *bound_names(goal.conclusion)}
    for part in map(str.strip, tactic.split(";")):
        plain = _TAKES_APART.fullmatch(part)
        if plain is None or _BRINGS_MORE.search(part):
            return False
        if not own.issuperset(re.findall(NAME, plain["split"] or plain["used"] or "")):
            return False
        if made > 1 and (part.startswith("rewrite") or (plain["used"] and " in " in part)):
            return False  # side conditions, which can be asked for again and again
        if part.startswith("intro"):
            own.update(re.findall(NAME, part))
    return True
