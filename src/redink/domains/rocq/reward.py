"""The `proof` reward."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from redink.config import Location, SandboxConfig, Section, Share
from redink.data.rows import brief
from redink.domains.rocq.audit import Auditor
from redink.domains.rocq.progress import share_proved
from redink.domains.rocq.prover import Prover, ProverLost, ProverPool, Rejected, State, Unavailable
from redink.domains.rocq.prover.installation import HOW_TO_INSTALL, find_compiler
from redink.domains.rocq.replay import replay
from redink.domains.rocq.scripts import find_script
from redink.domains.rocq.sentences import split_sentences
from redink.domains.rocq.theorems import Theorem, read_theorem
from redink.errors import InputError
from redink.records import Attempt, Mark, Task, Verdict, fault
from redink.registry import Dropped
from redink.verifiers.options import Words, read_options
from redink.verifiers.protocol import CUT_OFF, Verifier, failed

_MESSAGE_CHARS = 1000


class ProofOptions(Section):
    partial: Share = 0.25  # what an unfinished proof can approach; `false` reads as 0
    strict: bool = False  # audit every proof, and replay it in a fresh compiler
    axioms: Words = []  # noqa: RUF012
    server: Location | None = None


class ProofVerifier(Verifier):
    def __init__(self, options: Mapping[str, Any], sandbox: SandboxConfig) -> None:
        if options.get("partial") is True:  # as `tests` spells it, and not a share of 1
            options = {key: value for key, value in options.items() if key != "partial"}
        self._options = read_options("proof", ProofOptions, options)
        self._sandbox = sandbox
        self._auditor = Auditor(self._options.axioms)
        self._compiler = find_compiler() if self._options.strict else None
        self._pool = ProverPool(sandbox, self._options.server)

    def prepare(self, tasks: Sequence[Task]) -> None:
        super().prepare(tasks)
        if tasks:
            self._pool.warm_up(theorem_of(tasks[0]))
        if self._options.strict and self._compiler is None:
            raise InputError(
                "Reported proofs are replayed in a fresh compiler, and there is no coqc on the PATH. "
                f"{HOW_TO_INSTALL} Or trust the warm prover alone, with rewards.proof.strict=false"
            )

    def validate(self, task: Task) -> None:
        theorem_of(task)

    def grade(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        groups: dict[Theorem, dict[tuple[str, bool, bool], Attempt]] = {}
        keys = [(theorem_of(a.task), (a.answer, a.truncated, a.is_program)) for a in attempts]
        for (theorem, answer), attempt in zip(keys, attempts, strict=True):
            groups.setdefault(theorem, {})[answer] = attempt
        # One prover takes a theorem's answers, sorted so that their equal beginnings run once. With few
        # theorems, several share them.
        ways = max(self._pool.size // max(len(groups), 1), 1)
        jobs = [
            (theorem, answers)
            for theorem, group in groups.items()
            for way in range(ways)
            if (answers := sorted(group)[way::ways])
        ]

        def work(prover: Prover, index: int) -> dict[Any, Verdict]:
            theorem, answers = jobs[index]
            verdicts = self._grade_group(prover, theorem, [groups[theorem][answer] for answer in answers])
            return {(theorem, answer): verdict for answer, verdict in zip(answers, verdicts, strict=True)}

        done = self._pool.map(work, [theorem for theorem, _ in jobs])
        verdicts = {key: verdict for job in done for key, verdict in job.items()}
        return [verdicts[key] for key in keys]

    def close(self) -> None:
        self._pool.close()

    def _grade_group(self, prover: Prover, theorem: Theorem, attempts: Sequence[Attempt]) -> list[Verdict]:
        verdicts = []
        for attempt in attempts:
            try:
                verdicts.append(self._judge(prover, prover.start(theorem), attempt))
            except Unavailable as error:
                message = f"{attempt.task.id} is unavailable, since its statement does not load: {error}"
                return [fault(_shortened(message))] * len(attempts)
            except ProverLost as error:
                verdicts.append(fault(f"task {attempt.task.id}: {error}"))
        return verdicts

    def _judge(self, prover: Prover, state: State, attempt: Attempt) -> Verdict:
        start, end = (0, len(attempt.answer)) if attempt.is_program else find_script(attempt.answer)
        script = attempt.answer[start:end].rstrip()
        if next(split_sentences(script), None) is None:
            return CUT_OFF if attempt.truncated else failed("no_answer", "the answer holds no proof")
        try:
            state = prover.run(state, script)
            prover.finish(state)
        except Rejected as error:
            return self._failure(
                error, script, start, cut_off=attempt.truncated and end == len(attempt.answer)
            )
        if objection := self._objection(prover, state):
            message = _shortened(objection)
            return failed("wrong", message, _blame(start, _whole(script), message))
        return Verdict(score=1.0, passed=True)

    def _objection(self, prover: Prover, finished: State) -> str | None:
        if not self._options.strict and self._auditor.header_is_clean(prover, finished.theorem):
            return None
        objection = self._auditor.objection(prover, finished)
        return objection or (self._compiler and replay(finished, self._compiler, self._sandbox)) or None

    def _failure(self, error: Rejected, script: str, offset: int, *, cut_off: bool) -> Verdict:
        score = self._options.partial * share_proved(error.state)
        # Goals that are left want more text at the end. A proof that the kernel refuses is wrong as a whole.
        span = error.span or ((len(script), len(script)) if error.state.goals.all else _whole(script))
        if cut_off and span[1] == len(script) and (error.span is None or not script.endswith(".")):
            return replace(CUT_OFF, score=score)
        message = _shortened(str(error))
        verdict = failed("truncated" if cut_off else error.status, message, _blame(offset, span, message))
        return replace(verdict, score=score)


def _whole(script: str) -> tuple[int, int]:
    return len(script) - len(script.lstrip()), len(script)


def _blame(offset: int, span: tuple[int, int], message: str) -> Mark:
    return Mark(start=offset + span[0], end=offset + span[1], value=-1.0, message=message, source="proof")


def _shortened(message: str) -> str:
    """The prover puts the context first, and what went wrong last."""
    message = " ".join(message.split())
    half = _MESSAGE_CHARS // 2
    return message if len(message) <= _MESSAGE_CHARS else f"{message[:half]} ... {message[-half:]}"


def theorem_of(task: Task) -> Theorem:
    code = task.data.get("code")
    try:
        if not isinstance(code, str):
            raise ValueError('is missing. A theorem looks like {"name": "easy", "code": "Goal True. Proof."}')
        return read_theorem(code)
    except ValueError as error:
        raise InputError(f"Task {brief(task.id)} is no theorem for `proof`: its `code` {error}.") from None


def screen(tasks: Sequence[Task], options: Mapping[str, Any], sandbox: SandboxConfig) -> list[Task | Dropped]:
    """Each task with its `goal` as the prover prints it, or Dropped if its statement does not load."""
    theorems = [theorem_of(task) for task in tasks]

    def load(prover: Prover, index: int) -> Task | Dropped:
        task = tasks[index]
        try:
            goal = "\n\n".join(map(str, prover.start(theorems[index]).goals.focused))
        except Unavailable as error:
            return Dropped(_shortened(str(error)))
        except ProverLost:
            return task  # no fault of the statement's
        return task if task.data.get("goal") else replace(task, data={**task.data, "goal": goal})

    with ProverPool(sandbox, read_options("proof", ProofOptions, options).server) as pool:
        pool.warm_up(min(theorems, key=lambda theorem: theorem.imports))
        return pool.map(load, theorems)
