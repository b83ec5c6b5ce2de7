"""Calling a user's function under a time limit, so that one that hangs is named."""

import asyncio
import inspect
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from typing import Any

from redink.errors import RedinkError
from redink.terminal import note

_RETRY_SECONDS = 0.1  # between interruptions, since a bare `except:` swallows one
_GRACE_SECONDS = 2


class _OutOfTime(BaseException):
    """Not an Exception, so that the function's own handlers let it pass."""


class Caller:
    def __init__(self, name: str, timeout: float, kind: str = "reward") -> None:
        self.name, self._timeout = name, timeout
        self._hung = (
            f"The {kind} '{name}' has not returned after {timeout:g} s. "
            "Fix the function, or raise reward_timeout if it is only slow."
        )
        # One event loop for good: async clients stay bound to the loop that first used them.
        self._loop: asyncio.AbstractEventLoop | None = None

    def run(self, jobs: Sequence[Callable[[], Any]]) -> list[Any]:
        """What each job returned or raised. Those that are async are awaited together."""
        results = [self._limited(job) for job in jobs]
        waiting = [index for index, result in enumerate(results) if inspect.isawaitable(result)]
        if waiting:
            loop = self._loop = self._loop or asyncio.new_event_loop()
            awaited = self._limited(
                lambda: loop.run_until_complete(_together([results[index] for index in waiting])),
                needs_loop=True,
            )
            for place, index in enumerate(waiting):
                results[index] = awaited if isinstance(awaited, BaseException) else awaited[place]
        return results

    def close(self) -> None:
        if self._loop and not self._loop.is_running():
            self._loop.close()

    def _limited(self, job: Callable[[], Any], *, needs_loop: bool = False) -> Any:
        can_signal = threading.current_thread() is threading.main_thread() and hasattr(signal, "setitimer")
        if can_signal and not (needs_loop and _loop_is_running()):  # in a notebook, one is
            return self._on_this_thread(job)
        future: Future[Any] = Future()
        threading.Thread(target=lambda: future.set_result(_outcome(job)), daemon=True).start()
        try:
            return future.result(self._timeout)
        except TimeoutError:
            raise RedinkError(self._hung) from None

    def _on_this_thread(self, job: Callable[[], Any]) -> Any:
        """Only the main thread can be interrupted, and only there may the function set alarms of its own."""
        deadline, thread, over = time.monotonic() + self._timeout, threading.get_ident(), threading.Event()
        running = True

        def interrupt(*_: object) -> None:
            if running and time.monotonic() >= deadline:
                raise _OutOfTime

        def watch() -> None:
            told, wait = False, self._timeout
            while not over.wait(wait):
                signal.pthread_kill(thread, signal.SIGVTALRM)
                if not told and time.monotonic() > deadline + _GRACE_SECONDS:
                    note(f"{self._hung} It ignores interruption, so end the run by hand.")
                    told = True
                wait = _RETRY_SECONDS

        # The watcher ends a wait. The processor-time alarm ends a runaway regex, which starves other threads.
        previous = signal.signal(signal.SIGVTALRM, interrupt)
        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, _RETRY_SECONDS * 5, _RETRY_SECONDS * 5)
            result = _outcome(job)
        except _OutOfTime:
            result = None
        finally:
            running = False
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            over.set()
            watcher.join()
            signal.signal(signal.SIGVTALRM, previous or signal.SIG_DFL)
        if time.monotonic() >= deadline:
            raise RedinkError(self._hung)
        return result


def _outcome(job: Callable[[], Any]) -> Any:
    try:
        return job()
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        return error


async def _together(awaitables: Sequence[Awaitable[Any]]) -> list[Any]:
    async def outcome(awaitable: Awaitable[Any]) -> Any:
        try:
            return await awaitable
        except SystemExit as error:  # asyncio would let it stop the whole loop
            return error

    return await asyncio.gather(*map(outcome, awaitables), return_exceptions=True)


def _loop_is_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
