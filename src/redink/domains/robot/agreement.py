"""Checking a run against the reference program's run in the same inferred world."""

from difflib import SequenceMatcher

from redink.domains.robot.findings import Findings, show
from redink.domains.robot.progress import FAULT_KEEPS
from redink.domains.robot.simulator.skills import QUERIES, Call, Run


def compare(run: Run, reference: Run) -> Findings:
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
        # Two sentences in a row are one speech, two looks one wait, and two moves to a room one move.
        repeats = deed == previous and call.skill in ("say", "is_in_room", "go_to")
        if call.skill not in QUERIES:
            previous = deed
            if not repeats:
                deeds[place] = deed
    return deeds


def _deed(call: Call) -> tuple[str, ...]:
    return call.skill, "" if call.skill == "ask" else call.subject, call.room
