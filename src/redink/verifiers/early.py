"""Grading the answers that have ended while the others are still being sampled."""

import threading
from collections.abc import Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from redink.records import Attempt, Verdict
from redink.verifiers.protocol import Verifier, identity_of


class EarlyStart:
    """The verifier is given one batch at a time: whatever has ended since it began the last."""

    def __init__(self, verifier: Verifier) -> None:
        self._verifier = verifier
        self._thread = ThreadPoolExecutor(1, "early-grading")
        self._lock = threading.Lock()  # a server's answers end on many threads
        self._begun: dict[Hashable, Attempt] = {}
        self._waiting: list[Attempt] = []
        self._batches: list[Future[dict[Hashable, Verdict | None]]] = []

    def begin(self, attempt: Attempt) -> None:
        with self._lock:
            if identity_of(attempt) not in self._begun:
                self._begun[identity_of(attempt)] = attempt
                self._waiting.append(attempt)
                if len(self._waiting) == 1:
                    self._batches.append(self._thread.submit(self._grade_waiting))

    def grade(self, attempts: Sequence[Attempt]) -> Sequence[Verdict | None]:
        """As the verifier's own `grade`. What was begun is then forgotten."""
        if not self._begun:
            return self._verifier.grade(attempts)
        try:
            for attempt in attempts:
                self.begin(attempt)
            verdicts = {key: verdict for batch in self._batches for key, verdict in batch.result().items()}
            return [verdicts[identity_of(attempt)] for attempt in attempts]
        finally:
            self._begun, self._batches = {}, []

    def close(self) -> None:
        # Closing the verifier ends a batch that is under way.
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _grade_waiting(self) -> dict[Hashable, Verdict | None]:
        with self._lock:
            batch, self._waiting = self._waiting, []
        return dict(zip(map(identity_of, batch), self._verifier.grade(batch), strict=True))
