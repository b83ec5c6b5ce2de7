"""Reward functions written for TRL: one call a batch, by keyword, returning a list."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from redink.records import Attempt, Verdict, fault
from redink.verifiers.function import Caller, read_result
from redink.verifiers.protocol import Progress, Verifier


class TrlVerifier(Verifier):
    def __init__(
        self, function: Callable[..., Any], options: Mapping[str, Any], caller: Caller, progress: Progress
    ) -> None:
        self._function, self._options, self._caller, self._progress = function, options, caller, progress
        parameters = inspect.signature(function).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        self._accepts: Callable[[str], bool] = lambda name: takes_any or name in parameters

    def grade(self, attempts: Sequence[Attempt]) -> Sequence[Verdict | None]:
        arguments = {name: value for name, value in self._arguments(attempts).items() if self._accepts(name)}
        results = self._caller(lambda: self._function(**{**arguments, **self._options}))
        if isinstance(results, BaseException):
            return [read_result(results)] * len(attempts)
        results = results.tolist() if hasattr(results, "tolist") else results
        if not isinstance(results, list | tuple) or len(results) != len(attempts):
            return [fault(f"did not return a list of {len(attempts)} rewards, one a completion")] * len(
                attempts
            )
        return [read_result(result) for result in results]

    def _arguments(self, attempts: Sequence[Attempt]) -> dict[str, Any]:
        tasks = [attempt.task for attempt in attempts]
        columns = {name for task in tasks for name in task.data} - {"prompt", "completion"}
        return {
            "id": [task.id for task in tasks],
            **{name: [task.data.get(name) for task in tasks] for name in columns},
            "prompts": [task.prompt for task in tasks],
            "completions": [
                a.answer if isinstance(a.task.prompt, str) else [{"role": "assistant", "content": a.answer}]
                for a in attempts
            ],
            "completion_ids": [list(attempt.token_ids) for attempt in attempts],
            "trainer_state": SimpleNamespace(global_step=self._progress.step, max_steps=self._progress.steps),
            "log_metric": lambda name, value: self._progress.log(f"{self._caller.name}/{name}", value),
            "log_extra": lambda column, values: None,  # TRL's table of completions has no counterpart
        }

    def close(self) -> None:
        self._caller.close()
