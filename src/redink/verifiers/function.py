"""A user's function as a verifier."""

import asyncio
import inspect
import math
import queue
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any

from redink.errors import InputError, RedinkError
from redink.records import Attempt, Mark, Verdict, fault
from redink.verifiers.protocol import Verifier


def read_result(result: Any) -> Verdict | None:
    """What a reward function returned or raised, as a verdict. None means that it does not apply."""
    if isinstance(result, BaseException):
        return fault(f"raised {type(result).__name__}: {result}")
    try:
        return _to_verdict(result)
    except (
        TypeError,
        ValueError,
        RuntimeError,
        OverflowError,
    ) as error:  # such as an array of several numbers
        return fault(f"returned something that is not one number: {error}")


def _to_verdict(result: Any) -> Verdict | None:
    if result is None or isinstance(result, Verdict):
        verdict = result
    elif isinstance(result, bool) or type(result).__name__ in ("bool", "bool_"):  # numpy's too
        verdict = Verdict(score=float(result), passed=bool(result))
    elif hasattr(result, "__float__") and not isinstance(result, str):
        verdict = Verdict(score=float(result))
    else:
        return fault(f"returned a {type(result).__name__}, not a number, a bool, a Verdict or None")
    if verdict is not None and verdict.score is not None and not math.isfinite(verdict.score):
        return fault(f"returned {verdict.score}")
    if verdict is not None and not all(isinstance(mark, Mark) for mark in verdict.marks):
        return fault("returned marks that are not redink.Mark records")
    return verdict


class Caller:
    """Runs a user's function on a thread of its own, so that one that hangs can be named."""

    def __init__(self, name: str, timeout: float) -> None:
        self.name, self.timeout = name, timeout
        self._jobs: queue.SimpleQueue[Callable[[], Any] | None] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name=f"reward {name}", daemon=True).start()

    def __call__(self, job: Callable[[], Any]) -> Any:
        """The job's result, awaited if need be, or the exception that it raised."""
        self._jobs.put(job)
        try:
            return self._results.get(timeout=self.timeout)
        except queue.Empty:
            raise RedinkError(
                f"The reward '{self.name}' has not returned after {self.timeout:g} s. "
                "Fix the function, or raise reward_timeout if it is only slow."
            ) from None

    def close(self) -> None:
        self._jobs.put(None)

    def _serve(self) -> None:
        # One event loop for good: async clients stay bound to the loop that first used them.
        with asyncio.Runner() as runner:
            while (job := self._jobs.get()) is not None:
                try:
                    result = job()
                    self._results.put(runner.run(_wait(result)) if inspect.isawaitable(result) else result)
                except BaseException as error:
                    self._results.put(error)


async def _wait(result: Awaitable[Any]) -> Any:
    return await result


class FunctionVerifier(Verifier):
    """Calls `judge(attempt)` for each answer. An async function's calls run together."""

    def __init__(self, judge: Callable[[Attempt], Any], caller: Caller, *, is_async: bool) -> None:
        self._judge, self._caller, self._is_async = judge, caller, is_async

    def grade(self, attempts: Sequence[Attempt]) -> list[Verdict | None]:
        if self._is_async:
            results = self._caller(lambda: self._gather(attempts))
            results = [results] * len(attempts) if isinstance(results, BaseException) else results
        else:
            results = [self._caller(partial(self._judge, attempt)) for attempt in attempts]
        return [read_result(result) for result in results]

    async def _gather(self, attempts: Sequence[Attempt]) -> list[Any]:
        return await asyncio.gather(*map(self._judge, attempts), return_exceptions=True)

    def close(self) -> None:
        self._caller.close()


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def native_verifier(function: Callable[..., Any], options: Mapping[str, Any], caller: Caller) -> Verifier:
    """Our own convention: `function(task, answer, **options)`."""
    try:
        inspect.signature(function).bind(None, None, **options)
    except TypeError as error:
        raise InputError(
            f"The reward '{caller.name}' cannot be called as (task, answer) with its options: {error}. "
            "Write it as def reward(task, answer), or name its argument `completions` for TRL's convention."
        ) from None
    return FunctionVerifier(
        lambda attempt: function(attempt.task, attempt.answer, **options), caller, is_async=is_async(function)
    )
