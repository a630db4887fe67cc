"""Runs a function on a second core, and here after all if that fails."""

import contextlib
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")


def has_spare_core() -> bool:
    """A fork is only safe while no other thread may hold a lock."""
    return len(os.sched_getaffinity(0)) > 1 and threading.active_count() == 1


@contextlib.contextmanager
def meanwhile(work: Callable[[], T]) -> Iterator[Callable[[], T]]:
    """Gives a function that waits for the result. `work` must change nothing."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def send() -> None:
        receiver.close()  # Or an orphan would wait for ever to be read.
        with contextlib.suppress(BaseException):  # The parent will meet it again, and report it.
            sender.send(work())

    def result() -> T:
        with contextlib.suppress(EOFError, OSError):
            received: T = receiver.recv()
            return received
        return work()

    process = multiprocessing.get_context("fork").Process(target=send)
    with sender, contextlib.suppress(OSError, AssertionError):  # A daemon may have no children.
        process.start()
    try:
        yield result
    finally:
        receiver.close()
        if process.pid:
            process.kill()
            process.join()
