"""Starts child processes, ties them to our own life, and ends them with all that they started.

Each child runs under its own copy of `watchdog.py`, which adopts the child's orphans and ends the
whole tree if we are killed.
"""

import asyncio
import contextlib
import fcntl
import marshal
import os
import resource
import select
import shlex
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT
from typing import IO, Self

import psutil

from repro import watchdog

# We chose this for a `repro` command that has to stop its server and then write a large report.
SELF_STOP_SECONDS = 900
OUTPUT_BYTES, OUTPUT_LINES = 1 << 16, 400  # Only the end of a command's output is kept.
# This is read before a soak raises our own limit, so that a server runs as it would without us.
_FILE_LIMIT = resource.getrlimit(resource.RLIMIT_NOFILE)
# From <linux/pidfd.h>: a request for the 64-byte `struct pidfd_info`, which opens with a mask and
# ends with the exit status.
PIDFD_GET_INFO, PIDFD_INFO_EXIT = 0xC040FF0B, 1 << 3
_PIDFD_INFO = struct.Struct("Q52xi")

Command = str | Sequence[str]  # A string is run by the shell.
Stream = int | IO[bytes] | None


class Child:
    """A command in a session of its own, so that the terminal's Ctrl-C reaches only us.

    Starting and polling do not block. From async code, call `stop` in a thread if it has a grace.
    """

    def __init__(
        self,
        command: Command,
        env: Mapping[str, str] | None = None,
        *,
        stdin: bytes = b"",
        stdout: Stream = PIPE,
        stderr: Stream = STDOUT,
        grace: float = 0,
        cleanup: str | None = None,
        stops_itself: bool = False,
    ) -> None:
        """`grace` is the time from SIGTERM to SIGKILL. `cleanup` is run only if we are killed.

        With `stops_itself` only the command is signalled, and it ends its own children.
        """
        self._grace, self._stops_itself = grace, stops_itself
        self._channel, theirs = socket.socketpair()
        with theirs:
            self._watchdog = subprocess.Popen(
                [sys.executable, "-I", "-S", watchdog.__file__, str(theirs.fileno())],
                stdin=PIPE if stdin else DEVNULL,
                stdout=stdout,
                stderr=stderr,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        # The caller reads and closes this pipe, if it asked for one.
        self.output = self._watchdog.stdout or self._watchdog.stderr
        # These processes are still ended if the watchdog itself is killed.
        self.known: set[psutil.Process] = set()
        self._pid: int | None = None
        self._process: psutil.Process | None = None
        self._exit: ExitWatch | None = None
        self._status: int | None = None

        words = ["/bin/sh", "-c", command] if isinstance(command, str) else command
        variables = os.environ if env is None else env
        orders = (
            [os.fsencode(word) for word in words],
            {os.fsencode(name): os.fsencode(value) for name, value in variables.items()},
            _FILE_LIMIT,
            cleanup and os.fsencode(cleanup),
            grace,
            stops_itself,
        )
        with contextlib.suppress(ConnectionError):
            # The socket keeps keys out of `ps`, and the watchdog safe from `pkill -f SERVER`.
            self._channel.sendall(marshal.dumps(orders))
            if self._watchdog.stdin:
                with self._watchdog.stdin as pipe:
                    pipe.write(stdin)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def pid(self) -> int | None:
        """Waits until the command has been started. None if it could not be."""
        while self._pid is None and self._status is None:
            self._receive(1)
        return self._pid

    def poll(self) -> int | None:
        """The command's exit status or negated signal number, or None while it runs."""
        while self._status is None and self._receive(0):
            pass
        return self._status

    def wait(self, seconds: float = float("inf")) -> int | None:
        deadline = time.monotonic() + seconds
        while self.poll() is None and time.monotonic() < deadline:
            self._receive(0.1)
        return self._status

    def members(self) -> list[psutil.Process]:
        """The command and all that it started, as far as they live. The watchdog is not one."""
        self.poll()
        roots = list(self.known)
        if self._watchdog.poll() is None:
            roots.insert(0, psutil.Process(self._watchdog.pid))
        found: set[psutil.Process] = set()
        for root in roots:
            if root not in found:
                with contextlib.suppress(psutil.Error):
                    found.update(root.children(recursive=True))
        self.known = set(filter(is_alive, self.known | found))
        return sorted(self.known, key=lambda process: process.pid)

    def stop(self, hurried: Callable[[], bool] = lambda: False) -> list[int]:
        """Ends the whole tree, even if the command itself has ended. Returns the survivors."""

        def find() -> list[int]:
            if self._stops_itself:
                return [self._pid] if self._pid and self.poll() is None else []
            return [process.pid for process in self.members()]

        # If this is interrupted, the socket closes and the watchdog finishes the job.
        with self._channel:
            survivors = watchdog.end_processes(find, self._grace, hurried) if self.pid else []
            self.wait(0 if survivors else 1)
            self._dismiss_watchdog()
        return survivors

    def close(self) -> None:
        """Stops a command that still runs.

        One that has ended by itself keeps the daemons that it left on purpose, such as a
        compiler's cache or a shared ssh connection.
        """
        if self.poll() is None:
            self.stop()
        else:
            self._dismiss_watchdog()

    def _dismiss_watchdog(self) -> None:
        with self._channel, contextlib.suppress(OSError):
            self._channel.send(watchdog.DISMISS)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._watchdog.wait(2)
        if self._exit:
            self._exit.close()

    def _receive(self, seconds: float) -> bool:
        """Takes one report from the watchdog. Returns False if none came in that time."""
        data = b""
        with contextlib.suppress(OSError, ValueError):  # Either end may have been closed.
            poller = select.poll()
            poller.register(self._channel, select.POLLIN)
            if not poller.poll(1000 * seconds):
                return False
            data = self._channel.recv(watchdog.NUMBER.size)
        if not data:
            self._poll_without_watchdog(seconds)
        elif self._pid is None:
            (pid,) = watchdog.NUMBER.unpack(data)
            self._pid, self._exit = pid, ExitWatch(pid)
            with contextlib.suppress(psutil.Error):
                self._process = psutil.Process(pid)
                self.known.add(self._process)
        else:
            (self._status,) = watchdog.NUMBER.unpack(data)
        return bool(data)

    def _poll_without_watchdog(self, seconds: float) -> None:
        """The watchdog's death is not the command's, which may run on."""
        if self._process and is_alive(self._process):
            time.sleep(seconds)
            return
        status = self._exit.status() if self._exit else None
        self._status = self._watchdog.wait() if status is None else status


async def run_briefly(
    command: Command,
    seconds: float,
    env: Mapping[str, str] | None = None,
    give_up: Callable[[], bool] = lambda: False,
) -> tuple[int | None, str]:
    """Returns the exit status and the end of the output. The status is None if it was killed."""
    child, output, deadline = Child(command, env), b"", time.monotonic() + seconds
    assert child.output
    os.set_blocking(child.output.fileno(), False)
    with child.output as pipe, child:
        while True:
            status = child.poll()  # This comes first, so that the last read misses nothing.
            output = (output + (pipe.read() or b""))[-OUTPUT_BYTES:]
            if status is not None or time.monotonic() > deadline or give_up():
                return status, output.decode(errors="replace")
            await asyncio.sleep(0.02)


def run_module(
    arguments: Sequence[str],
    env: Mapping[str, str] | None = None,
    *,
    stdin: bytes = b"",
    stdout: Stream = DEVNULL,
    must_end: Callable[[], bool] = lambda: False,
) -> tuple[int, str]:
    """Runs one of our own modules, and returns its exit status and the end of its error output.

    If we are interrupted or killed, or once it `must_end`, it gets one SIGTERM and time to stop its
    server in good order. With `stdout=PIPE`, its ordinary output is returned as well.
    """
    lines = deque[bytes](maxlen=OUTPUT_LINES)

    def read(pipe: IO[bytes]) -> None:
        with pipe:
            lines.extend(pipe)

    with Child(
        module_command(arguments),
        env,
        stdin=stdin,
        stdout=stdout,
        stderr=STDOUT if stdout == PIPE else PIPE,  # Unlike a file, a pipe works on a full disk.
        grace=SELF_STOP_SECONDS,
        stops_itself=True,
    ) as child:
        # A thread goes on reading while the child is being stopped, so that it never blocks.
        reader = threading.Thread(target=read, args=(child.output,), daemon=True)
        reader.start()
        while (status := child.wait(0.2)) is None and not must_end():
            pass
    reader.join()
    status = -signal.SIGTERM if status is None else status
    return status, b"".join(lines).decode(errors="replace").strip()


def module_command(arguments: Sequence[str]) -> list[str]:
    # -P keeps the working directory, whose modules could shadow ours, off the path.
    return [sys.executable, "-P", "-m", *arguments]


@contextlib.contextmanager
def scratch_folder(prefix: str) -> Iterator[Path]:
    """A temporary folder that is removed even if we are killed."""
    with tempfile.TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True) as folder:
        remove = shlex.join(["rm", "-rf", "--", folder])
        with Child("true", stdout=DEVNULL, cleanup=remove):
            yield Path(folder)


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def describe_exit(status: int) -> tuple[str, str]:
    """Returns words for a message, and a short form for a signature.

    A shell reports a signal that killed its child as the signal's number plus 128.
    """
    number = -status if status < 0 else status - 128
    if number in signal.valid_signals() and number < signal.NSIG // 2:
        name = signal.Signals(number).name
        return f"was killed by {name}", name
    return f"exited with status {status}", f"exit status {status}"


class ExitWatch:
    """Finds the exit status of a process that is not our child, and so cannot be waited for.

    Linux 6.15 and later keep the status for us. On older kernels only a zombie shows it.
    """

    def __init__(self, pid: int) -> None:
        self._pid, self._handle = pid, -1
        with contextlib.suppress(OSError):
            self._handle = os.pidfd_open(pid)

    def status(self) -> int | None:
        """An exit code, or the negated number of a signal. None where the kernel does not say."""
        with contextlib.suppress(OSError, ValueError):
            request = _PIDFD_INFO.pack(PIDFD_INFO_EXIT, 0)
            mask, status = _PIDFD_INFO.unpack(fcntl.ioctl(self._handle, PIDFD_GET_INFO, request))
            if mask & PIDFD_INFO_EXIT:
                return os.waitstatus_to_exitcode(status)
        with contextlib.suppress(OSError, ValueError, IndexError):
            fields = Path(f"/proc/{self._pid}/stat").read_bytes().rpartition(b")")[2].split()
            if fields[0] == b"Z":
                return os.waitstatus_to_exitcode(int(fields[49]))
        return None

    def close(self) -> None:
        if self._handle >= 0:
            os.close(self._handle)
            self._handle = -1
