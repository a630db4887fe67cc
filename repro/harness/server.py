"""A launched server's life: start it, notice its death at once, and leave nothing of it behind."""

import asyncio
import contextlib
import os
import secrets
import shlex
import signal
import socket
import sys
import time
from collections.abc import Callable
from urllib.parse import urlsplit

import psutil

from monitors.processes import ProcessTree
from monitors.sources import OnLine, PipeReader, run_briefly, spawn
from repro.harness.options import Options

MARK = "REPRO_BOOT"  # Every descendant inherits it, even one that forks away.
GRACE_SECONDS, STOP_COMMAND_SECONDS = 10, 120


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def port_of(url: str) -> int:
    parts = urlsplit(url)
    return parts.port or (443 if parts.scheme == "https" else 80)


def command_for(options: Options, port: int) -> str | list[str]:
    if options.launch is None:
        defects = [word for name in options.defect for word in ("--defect", name)]
        # -P keeps the working directory, which may hold an `analysis` of its own, off the path.
        serve = [sys.executable, "-P", "-m", "repro", "serve", "--port", str(port)]
        return [*serve, *defects, *options.flags]
    command, flags = options.launch.replace("{port}", str(port)), shlex.join(options.flags)
    if "{flags}" in command:
        return command.replace("{flags}", flags)
    return f"{command} {flags}".rstrip()


def describe_exit(status: int) -> tuple[str, str]:
    """In words, and as a signature. A shell reports its child's signal as 128 more."""
    number = -status if status < 0 else status - 128
    if number in signal.valid_signals() and number < signal.NSIG // 2:
        name = signal.Signals(number).name
        return f"was killed by {name}", name
    return f"exited with status {status}", f"exit status {status}"


class Server:
    def __init__(self, options: Options, port: int, tree: ProcessTree, on_line: OnLine) -> None:
        self._tree, self._mark = tree, secrets.token_hex(8)
        self._stop_command = options.stop and options.stop.replace("{port}", str(port))
        self._environment = os.environ | options.variables
        environment = self._environment | {MARK: self._mark, "PYTHONUNBUFFERED": "1"}
        self._process = spawn(command_for(options, port), environment)
        assert self._process.stdout
        self._output = PipeReader(self._process.stdout, on_line)
        tree.launched = self._process.pid
        tree.add(psutil.Process(self._process.pid))

    def poll(self) -> int | None:
        """The command's exit status, once its last words have been read."""
        if (status := self._process.poll()) is not None:
            self._output.drain()
        return status

    def gather(self) -> list[psutil.Process]:
        """All live processes of the server, with those that left its tree."""
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process not in self._tree.members and self._is_marked(process):
                    self._tree.add(process)
        self._tree.refresh()
        return list(self._tree.members)

    async def stop(self, hurried: Callable[[], bool]) -> list[str]:
        """Ask, then kill. Returns what went wrong."""
        problems = []
        try:
            if self._stop_command:
                status, lines = await run_briefly(
                    self._stop_command, STOP_COMMAND_SECONDS, self._environment
                )
                if status != 0:
                    how = "did not end" if status is None else describe_exit(status)[0]
                    problems.append(f"The --stop command {how}. {' '.join(lines[-1:])}")
            self._signal(signal.SIGTERM, signal.SIGCONT)  # A stopped process cannot handle TERM.
            await self._wait(GRACE_SECONDS, hurried)
        finally:
            for _ in range(20):  # Again, for whatever was forked in between.
                if not self._signal(signal.SIGKILL):
                    break
                await self._wait(0.5, lambda: False)
            self.poll()
            self._output.close()
        if left := self.gather():
            problems.append(f"These processes outlived SIGKILL: {[p.pid for p in left]}.")
        return problems

    def _is_marked(self, process: psutil.Process) -> bool:
        # vLLM overwrites its environment with its title, so the session counts as well.
        in_session = os.getsid(process.pid) == self._process.pid
        return in_session or process.environ().get(MARK) == self._mark

    def _signal(self, *numbers: int) -> bool:
        members = self.gather()
        for process in members:
            for number in numbers:
                with contextlib.suppress(psutil.Error):
                    process.send_signal(number)
        return bool(members)

    async def _wait(self, seconds: float, hurried: Callable[[], bool]) -> None:
        deadline = time.monotonic() + seconds
        while self._tree.members and time.monotonic() < deadline and not hurried():
            await asyncio.sleep(0.05)
            self._tree.refresh()
