"""The one way in which work reaches the device: enqueue it, record an event, wait for the event."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import torch

Work = Callable[[], object]
Event = Callable[[], object]
"""Calling an event waits until all work enqueued before it is done."""


class Stream(Protocol):
    def enqueue(self, work: Work) -> None: ...

    def record(self) -> Event: ...

    def stall(self, seconds: float) -> None:
        """Hold up the device, and not the host."""


class CudaStream:
    """The work runs at once, but all that it does is launch kernels."""

    CYCLES_A_SECOND = 1.8e9

    def enqueue(self, work: Work) -> None:
        work()

    def record(self) -> Event:
        return torch.cuda.current_stream().record_event().synchronize  # type: ignore[no-any-return]

    def stall(self, seconds: float) -> None:
        torch.cuda._sleep(int(seconds * self.CYCLES_A_SECOND))


class ThreadStream:
    """A worker thread stands in for the device. As there, an error is sticky and surfaces late."""

    def __init__(self) -> None:
        # One torch thread: the other core belongs to the host side and to whoever drives it.
        self._worker = ThreadPoolExecutor(1, "device", torch.set_num_threads, (1,))
        self._error: Exception | None = None

    def enqueue(self, work: Work) -> None:
        self._worker.submit(self._run, work)

    def record(self) -> Event:
        return self._worker.submit(self._raise_error).result

    def stall(self, seconds: float) -> None:
        self.enqueue(lambda: time.sleep(seconds))

    def _run(self, work: Work) -> None:
        if self._error is None:
            try:
                work()
            except Exception as error:
                self._error = error

    def _raise_error(self) -> None:
        if self._error is not None:
            raise self._error


class DeferredStream:
    """Forces an ordering, for tests: work runs as late as waits allow, or if not `late`, at once."""

    def __init__(self, late: bool = True) -> None:
        self.late = late
        self._queue: deque[Work] = deque()
        self._done = 0

    def enqueue(self, work: Work) -> None:
        self._queue.append(work)
        if not self.late:
            self.record()()

    def record(self) -> Event:
        mark = self._done + len(self._queue)

        def wait() -> None:
            while self._done < mark:
                self._done += 1
                self._queue.popleft()()

        return wait

    def stall(self, seconds: float) -> None:
        """Nothing to do: no delay could change the forced order."""
