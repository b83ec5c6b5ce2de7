"""The record of one attempt at a task, as tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from redink.records import Attempt, StopReason, Task, Verdict
from redink.verifiers.rubric import Rubric


@dataclass(frozen=True, kw_only=True)
class Turn:
    """One stretch of sampled tokens. The sequences hold an entry for each."""

    start: int  # where its first token lies in the episode
    answer: str  # the opening that the recipe gave it, then what was sampled
    spans: Sequence[tuple[int, int]]  # the characters of `answer` that each token spells
    logprobs: Sequence[float]
    entropies: Sequence[float]
    stop: StopReason


@dataclass(frozen=True, kw_only=True)
class Episode:
    """One flat sequence: prompt, answer, and for many turns observation and answer again."""

    task: Task
    sample: int
    tokens: Sequence[int]
    turns: Sequence[Turn]
    verdict: Verdict | None = None
    parts: Mapping[str, Verdict] = field(default_factory=dict)

    @cached_property
    def positions(self) -> list[int]:
        """The indices of the sampled tokens. Only they carry loss."""
        return [turn.start + offset for turn in self.turns for offset in range(len(turn.spans))]

    @property
    def logprobs(self) -> list[float]:
        return [logprob for turn in self.turns for logprob in turn.logprobs]

    @property
    def stop(self) -> StopReason:
        return self.turns[-1].stop

    @property
    def score(self) -> float | None:
        """None until graded, and after a grader's fault."""
        return self.verdict.score if self.verdict else None

    def record(self, step: int, advantages: Sequence[float] | None = None) -> dict[str, Any]:
        """As the run folder stores it (docs/runs.md)."""
        assert self.verdict is not None
        last, verdict = self.attempt(), self.verdict
        return {
            "task_id": self.task.id,
            "step": step,
            "sample": self.sample,
            "prompt": self.task.prompt,
            "response": last.answer,
            "stop": self.stop,
            "truncated": last.truncated,
            **{name: getattr(verdict, name) for name in ("score", "passed", "status", "message")},
            "rewards": {name: part.score for name, part in self.parts.items()},
            "marks": [
                {name: getattr(mark, name) for name in ("start", "end", "value", "source", "message")}
                for mark in verdict.marks
            ],
            "tokens": last.token_ids,
            "spans": self.turns[-1].spans,
            "advantages": None if advantages is None else [round(value, 4) for value in advantages],
            **({"trace": [asdict(step) for step in verdict.trace]} if verdict.trace else {}),
        }

    def attempt(self) -> Attempt:
        last = self.turns[-1]
        return Attempt(
            task=self.task,
            answer=last.answer,
            truncated=last.stop == "length",
            token_ids=self.tokens[last.start : last.start + len(last.spans)],
        )


def graded(episodes: Sequence[Episode], rubric: Rubric) -> list[Episode]:
    results = zip(episodes, rubric.grade([episode.attempt() for episode in episodes]), strict=True)
    return [replace(episode, verdict=result.verdict, parts=result.parts) for episode, result in results]
