"""Checking a run against the reference program's run in the same inferred world."""

from collections.abc import Sequence
from difflib import SequenceMatcher

from redink.domains.robot.findings import Findings, show
from redink.domains.robot.progress import FAULT_KEEPS
from redink.domains.robot.simulator.skills import QUERIES, Call, Run


def compare(pairs: Sequence[tuple[Run, Run]]) -> list[Findings]:
    """A pair a world: the program's run, and the reference's."""
    worlds = [_compare(*pair) for pair in pairs]
    # Wording is free, but a program that says the same whatever it finds has reported nothing.
    ours, theirs = ({_speech(run) for run in runs} for runs in zip(*pairs, strict=True))
    if len(ours) == 1 < len(theirs) and all(world.passed for world in worlds):
        for world in worlds:
            said = [place for place, call in enumerate(world.run.calls) if call.skill == "say"]
            world.broke |= dict.fromkeys(said, "says the same whatever happens, unlike the reference")
            world.progress *= FAULT_KEEPS
    return worlds


def _speech(run: Run) -> tuple[str, ...]:
    return tuple(call.arguments[0] for call in run.calls if call.skill == "say")


def _compare(run: Run, reference: Run) -> Findings:
    """Progress is the share of both traces that they have in common, in order."""
    ours, theirs = _deeds(run), _deeds(reference)
    findings = Findings(run)
    matcher = SequenceMatcher(None, list(ours.values()), list(theirs.values()), autojunk=False)
    our_places, their_places = list(ours), list(theirs)
    for change, start, end, their_start, their_end in matcher.get_opcodes():
        places = our_places[start:end]
        if change == "equal":
            findings.met |= dict.fromkeys(places, "as the reference does")
        elif their_start == their_end:
            findings.broke |= dict.fromkeys(places, "the reference does not do this")
        else:
            wanted = show(reference.calls[their_places[their_start]])
            findings.broke |= dict.fromkeys(places, f"expected: {wanted}")
            if not places:
                findings.missing.append(f"missing: {wanted}")
    kept = 1.0 if run.ending == "done" else FAULT_KEEPS
    findings.progress = matcher.ratio() * kept
    return findings


def _deeds(run: Run) -> dict[int, tuple[str, ...]]:
    """By their place in the run, the calls that somebody watching would notice, less their wording."""
    deeds: dict[int, tuple[str, ...]] = {}
    previous = None
    for place, call in enumerate(run.calls):
        deed = _deed(call)
        # Two sentences in a row are one speech, two like looks one wait, and two moves to a room one move.
        repeats = deed == previous and call.skill in ("say", "is_in_room", "go_to")
        if call.skill not in QUERIES:
            previous = deed
            if not repeats:
                deeds[place] = deed
    return deeds


def _deed(call: Call) -> tuple[str, ...]:
    if call.skill == "ask":  # whose person may be a name, "person" or ""
        return call.skill, call.room
    return call.skill, call.subject, call.room, str(call.result)
