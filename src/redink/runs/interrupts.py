"""Ctrl-C and SIGTERM as exceptions that can be put off while the weights are changing."""

import signal
import threading
from typing import Any, Self


class Interrupts:
    def __init__(self) -> None:
        self._held = False
        self._pending: int | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other thread may set a handler
            self._previous = {number: signal.signal(number, self._handle) for number in _SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def hold(self) -> None:
        self._held = True

    def release(self) -> None:
        self._held = False
        if self._pending is not None:
            self._raise(self._pending)

    def _handle(self, number: int, _: object) -> None:
        # A second Ctrl-C does not wait. Schedulers repeat SIGTERM with no such meaning.
        if not self._held or self._pending == number == signal.SIGINT:
            self._raise(number)
        self._pending = number

    def _raise(self, number: int) -> None:
        self._held, self._pending = True, number
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


_SIGNALS = (signal.SIGINT, signal.SIGTERM)
