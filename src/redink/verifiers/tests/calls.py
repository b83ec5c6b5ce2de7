"""Tests that are arguments and an expected result. The answer makes all the calls without waiting for us."""

import marshal
import time
from typing import Any, NamedTuple

from redink.verifiers.tests import wire
from redink.verifiers.tests.answer import MAX_RESULT, Answer, Launch, checked_places
from redink.verifiers.tests.oracles import ORACLES
from redink.verifiers.tests.outcome import PASSED, NotLoaded, Outcome, Stopped, TaskFault, brief, raised
from redink.verifiers.tests.watch import Place

SLOWER = 4  # how many times the reference's time, or the size of its result, an answer may take
_REFERENCE_SECONDS = 60.0  # a call
_REFERENCE_BYTES = 512 << 20  # all its results


class Cases(NamedTuple):
    entry_point: str
    arguments: list[bytes]  # marshalled one by one, so that no call can change another's
    oracle: str
    atol: float
    is_evalplus: bool


class Expected(NamedTuple):
    results: list[bytes]
    seconds: list[float]
    in_place: bool  # the function returns nothing, so its arguments are compared after the call


class Calls:
    restarts_for_each_test = False

    def __init__(self, cases: Cases, expected: Expected, prelude: list[str]) -> None:
        self._cases = cases
        self._expected = expected
        self._prelude = prelude
        self.count = len(cases.arguments)

    def seconds(self, index: int, timeout: float) -> float:
        if self._cases.is_evalplus:  # its own limit is 1 s, a tenth of our default
            timeout = max(min(timeout, 1.0), timeout / 10)
        return max(timeout, SLOWER * self._expected.seconds[index])

    def start(self, launch: Launch, index: int) -> Answer:
        return _start(launch, self._cases, self._prelude, index, in_place=self._expected.in_place)

    def run(self, answer: Answer, index: int) -> Outcome:
        wanted = self._expected.results[index]
        head, _, body = answer.receive_bytes(max(MAX_RESULT, SLOWER * len(wanted))).partition(b"\n")
        if body == wanted:
            return PASSED
        places, error = answer.decoded(_read_head, head)
        if error:
            return raised(*error, places)
        cases = self._cases
        result, expected = answer.decoded(wire.loads, body), wire.loads(wanted)
        arguments = marshal.loads(cases.arguments[index])
        try:
            if ORACLES[cases.oracle](result, expected, arguments, cases.atol):
                return PASSED
        except (TypeError, ValueError, ArithmeticError, RecursionError):
            pass  # the result is not even of the right kind
        did = "left its arguments as" if self._expected.in_place else "returned"
        call = f"{cases.entry_point}({brief(arguments)[1:].removesuffix(']')})"
        return Outcome("wrong", f"{call} {did} {brief(result)}, expected {brief(expected)}", places[-1:])


def run_reference(launch: Launch, cases: Cases, prelude: list[str], *, in_place: bool = False) -> Expected:
    expected = Expected([], [], in_place)
    room = _REFERENCE_BYTES
    try:
        answer = _start(launch, cases, prelude, 0, in_place=in_place)
        for _ in cases.arguments:
            answer.meter.allow(max(launch.seconds, _REFERENCE_SECONDS))
            began = time.monotonic()
            head, _, body = answer.receive_bytes(room).partition(b"\n")
            if error := answer.decoded(_read_head, head)[1]:
                raise NotLoaded(raised(*error, ()))
            room -= len(body)
            expected.results.append(body)
            # The meter misses up to two ticks; the clock also counts waiting for a core.
            expected.seconds.append(min(time.monotonic() - began, answer.meter.spent + 0.04))
    except (NotLoaded, Stopped) as failure:
        where = f"input {len(expected.results) + 1}"
        raise TaskFault(f"the reference solution failed on {where}: {failure.outcome.message}") from None
    if not (in_place or cases.is_evalplus) and set(expected.results) == {b"null"}:
        changed = run_reference(launch, cases, prelude, in_place=True)
        given = [wire.dumps(wire.to_tree(marshal.loads(call), wire.opaque)) for call in cases.arguments]
        return expected if changed.results == given else changed
    if cases.oracle == "same" and any(b'{"opaque":' in result for result in expected.results):
        raise TaskFault(
            "the reference solution returns an object that is not plain data; test it with asserts"
        )
    return expected


def _start(launch: Launch, cases: Cases, prelude: list[str], index: int, *, in_place: bool) -> Answer:
    arguments = cases.arguments[index : index + 1 if launch.traced else None]
    answer = Answer(launch, "calls", prelude, [cases.entry_point, arguments, in_place], {})
    if answer.loaded() is not True:
        raise NotLoaded(Outcome("error", f"the answer does not define {cases.entry_point}"))
    return answer


def _read_head(head: bytes) -> tuple[list[Place], Any]:
    places, error = wire.loads(head)
    return checked_places(places), error and (str(error[0]), str(error[1]))
