"""Runs the engine in a thread of its own, and hands its output to the event loop."""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue

from repro.engine.core import Engine
from repro.engine.sequence import Output, Sequence

log = logging.getLogger(__name__)
Inbox = asyncio.Queue[Output | None]  # None says that the engine is dead.
# Seconds between deliveries, for each stream served. A chunk on the wire costs the interpreter far
# more than a token does, so on a fast device several steps' tokens share one.
REST = 1e-3


class Service:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.dead = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._inboxes: dict[Sequence, Inbox] = {}
        self._steps: deque[list[Output]] = deque()
        self._delivery_due = False
        threading.Thread(target=self._run, name="engine", daemon=True).start()

    @contextmanager
    def submit(self, sequence: Sequence) -> Iterator[Inbox]:
        """Leaving the block cancels the request, if it has not ended."""
        inbox = self._inboxes[sequence] = Inbox()
        if self.dead.is_set():
            inbox.put_nowait(None)
        self._commands.put(partial(self.engine.add, sequence))
        try:
            yield inbox
        finally:
            del self._inboxes[sequence]
            self._commands.put(partial(self.engine.scheduler.cancel, sequence))

    def _run(self) -> None:
        try:
            while True:
                while not (self.engine.busy and self._commands.empty()):
                    self._commands.get()()
                if outputs := self.engine.step():
                    self._steps.append(outputs)
                    if not self._delivery_due:
                        self._delivery_due = True
                        self._loop.call_soon_threadsafe(self._deliver_and_rest)
        except Exception:
            log.exception("EngineCore encountered a fatal error.")
            self._loop.call_soon_threadsafe(self._die)

    def _deliver_and_rest(self) -> None:
        # Clear the flag before looking, or a step that came in between would wait for ever.
        self._delivery_due = False
        if served := self._deliver():
            self._delivery_due = True
            self._loop.call_later(REST * served, self._deliver_and_rest)

    def _deliver(self) -> int:
        merged: dict[Sequence, Output] = {}
        for _ in range(len(self._steps)):
            for output in self._steps.popleft():
                if (earlier := merged.setdefault(output.sequence, output)) is not output:
                    earlier.tokens += output.tokens
                    earlier.finish_reason = output.finish_reason
        for sequence, output in merged.items():
            if inbox := self._inboxes.get(sequence):
                inbox.put_nowait(output)
        return len(merged)

    def _die(self) -> None:
        self._deliver()
        self.dead.set()
        for inbox in self._inboxes.values():
            inbox.put_nowait(None)
