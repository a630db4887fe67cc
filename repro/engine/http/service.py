"""Runs the engine in a thread of its own, and hands its output to the event loop."""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue

from repro.engine.core import Engine
from repro.engine.sequence import Output, Sequence

log = logging.getLogger(__name__)
Inbox = asyncio.Queue[Output | None]  # None says that the engine is dead.


class Service:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.dead = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._inboxes: dict[Sequence, Inbox] = {}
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
                    self._loop.call_soon_threadsafe(self._deliver, outputs)
        except Exception:
            log.exception("EngineCore encountered a fatal error.")
            self._loop.call_soon_threadsafe(self._die)

    def _deliver(self, outputs: list[Output]) -> None:
        for output in outputs:
            if inbox := self._inboxes.get(output.sequence):
                inbox.put_nowait(output)

    def _die(self) -> None:
        self.dead.set()
        for inbox in self._inboxes.values():
            inbox.put_nowait(None)
