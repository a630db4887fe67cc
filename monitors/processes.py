"""Tracks the server's processes: which they are, what they use, and which end or are replaced."""

import asyncio
import contextlib
import os
import re
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path

import psutil

from repro.core.events import ProcessEnded, ProcessReplaced, Sample, ServerExited, Sink
from repro.monitors.base import UnavailableError
from repro.process import ExitWatch, describe_exit, is_alive

# We chose this many seconds to allow for a supervisor that backs off before a restart.
REPLACED_WITHIN = 60


@dataclass
class _Member:
    name: str
    parent: int
    born: float
    seen: float
    from_boot: bool  # It was there at the boot, or it replaced one that was.
    listened: bool
    exit: ExitWatch
    memory_share: float = 0


class ExitTracker:
    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._members: dict[psutil.Process, _Member] = {}
        # Each is kept with the pid that ended.
        self._vacancies = deque[tuple[int, _Member]](maxlen=64)

    def note_alive(self, memory: dict[psutil.Process, float], at_boot: bool = False) -> None:
        """`memory` must have an entry for every live process of the server."""
        now, total = time.monotonic(), sum(memory.values()) or 1
        for process, used in memory.items():
            with contextlib.suppress(psutil.Error):
                member = self._members.get(process) or self._admit(process, at_boot)
                member.seen, member.memory_share = now, max(member.memory_share, used / total)
                member.name = process.name()  # A worker may rename itself once it has started.
                self._fill_vacancy(process.pid, member)

    def report(self, process: psutil.Process, name: str) -> None:
        event, words = ProcessEnded("", process.pid, name, source="process"), "ended"
        if member := self._members.pop(process, None):
            if (status := member.exit.status()) is not None:
                words, event.how = describe_exit(status)
            member.exit.close()
            self._vacancies.append((process.pid, member))
            event.seconds = round(member.seen - member.born, 2)
            event.ended_ago = round(time.monotonic() - member.seen, 2)
            event.from_boot, event.listened = member.from_boot, member.listened
            event.memory_share = round(member.memory_share, 3)
        event.text = f"Process {name} (pid {process.pid}) {words}."
        self._sink(event)

    def close(self) -> None:
        for member in self._members.values():
            member.exit.close()

    def _admit(self, process: psutil.Process, at_boot: bool) -> _Member:
        # Reading a process's sockets is slow while many streams are open, so it is done only once.
        sockets = process.net_connections("tcp") if at_boot else ()
        now = time.monotonic()
        self._members[process] = member = _Member(
            name=process.name(),
            parent=process.ppid(),
            born=now,
            seen=now,
            from_boot=at_boot,
            listened=any(socket.status == psutil.CONN_LISTEN for socket in sockets),
            exit=ExitWatch(process.pid),
        )
        return member

    def _fill_vacancy(self, pid: int, new: _Member) -> None:
        for vacancy in self._vacancies:
            left, old = vacancy
            alike = (old.name, old.parent) == (new.name, new.parent)
            if alike and old.seen < new.born < old.seen + REPLACED_WITHIN:
                self._vacancies.remove(vacancy)
                new.from_boot = old.from_boot
                words = f"Process {new.name} (pid {pid}) took the place of pid {left}."
                self._sink(ProcessReplaced(words, pid=left, source="process"))
                return


# These programs hold a port for a server that runs elsewhere.
FORWARDERS = re.compile(r"docker|rootless|slirp|pasta|ssh|kubectl|socat|nginx|envoy|haproxy|caddy")
ANONYMOUS_MEMORY = re.compile(r"^(?:RssAnon|VmSwap):\s+(\d+)", re.M)
ALLOCATED_MEMORY = re.compile(r"^VmData:\s+(\d+)", re.M)
# We chose this bound on remembered ids, for a server that keeps starting threads.
MAX_REMEMBERED = 100_000
# The items are the MiB in use, the MiB allocated, the CPU percent, and 1 if it is stopped.
Usage = tuple[float, float, float, float]


def listener(port: int) -> psutil.Process | None:
    """The oldest visible process that listens on a local port."""
    with contextlib.suppress(psutil.Error, ValueError):
        sockets = [s for s in psutil.net_connections("tcp") if s.status == psutil.CONN_LISTEN]
        owners = [
            psutil.Process(s.pid) for s in sockets if s.pid and s.laddr and s.laddr[1] == port
        ]
        return min(owners, key=psutil.Process.create_time)
    return None


class ProcessTree:
    """Members stay members when their parent dies, so orphans are still known."""

    def __init__(self) -> None:
        self.members: dict[psutil.Process, str] = {}
        # These are the ids of processes and threads. Past ones are kept, as log lines come late.
        self.ids: set[int] = set()
        self.names: set[str] = set()  # These are cut to 15 characters, as the kernel does.
        self.launched: int | None = None  # This is the pid of the launched command.
        self.is_server = False  # This is False if the tree is only a client, such as `docker run`.
        self.departed: list[tuple[psutil.Process, str]] = []

    def add(self, *processes: psutil.Process) -> None:
        for process in processes:
            self.members.setdefault(process, "")
        self.refresh()

    def refresh(self) -> None:
        for process in [process for process in self.members if not is_alive(process)]:
            self.departed.append((process, self.members.pop(process)))
        found: set[psutil.Process] = set()
        for process in list(self.members):
            if process not in found:
                with contextlib.suppress(psutil.Error):
                    found.update(filter(is_alive, process.children(recursive=True)))
        if len(self.ids) > MAX_REMEMBERED:
            self.ids.clear()
        for process in [*self.members, *found]:
            self.ids.add(process.pid)
            with contextlib.suppress(psutil.Error, OSError):
                self.members[process] = process.name()
                self.names.add(self.members[process][:15])
                for thread in Path(f"/proc/{process.pid}/task").iterdir():
                    if int(thread.name) not in self.ids:
                        self.ids.add(int(thread.name))
                        self.names.add((thread / "comm").read_text(errors="replace").strip())

    def ports(self) -> list[int]:
        """The ports on which a member listens."""
        found = set()
        for process in self.members:
            with contextlib.suppress(psutil.Error):
                sockets = process.net_connections("tcp")
                found |= {s.laddr[1] for s in sockets if s.status == psutil.CONN_LISTEN and s.laddr}
        return sorted(found)

    def note_listener(self, port: int) -> psutil.Process | None:
        """Returns the process behind a local port, if that is the server itself."""
        process = listener(port)
        with contextlib.suppress(psutil.Error):
            if process and process.pid != os.getpid() and not FORWARDERS.search(process.name()):
                self.is_server = True
                return process
        return None


def _memory_mib(process: psutil.Process) -> tuple[float, float]:
    """Returns the memory in use and allocated. Swap counts, as a swapped leak leaves RSS flat."""
    try:
        status = Path(f"/proc/{process.pid}/status").read_text(errors="replace")
    except OSError:
        info = process.memory_info()
        return info.rss / 2**20, info.vms / 2**20
    used, allocated = (
        sum(map(int, p.findall(status))) for p in (ANONYMOUS_MEMORY, ALLOCATED_MEMORY)
    )
    return used / 1024, allocated / 1024


def _seconds_waited(process: psutil.Process) -> float:
    with contextlib.suppress(OSError, ValueError, IndexError):
        threads = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
        return sum(int(path.read_text().split()[1]) for path in threads) / 1e9
    return 0


class Processes:
    name = "processes"

    def __init__(self, sink: Sink, tree: ProcessTree, port: int | None, launched: bool) -> None:
        self._sink, self._tree, self._port, self._launched = sink, tree, port, launched
        self._root: psutil.Process | None = None  # This is set only for an attached server.
        self._harness = psutil.Process()
        self._exits = ExitTracker(sink)
        self._waited: tuple[float, float] | None = None

    async def open(self) -> str:
        if self._port is None:
            raise UnavailableError("the server is not known to be on this machine")
        found = self._tree.note_listener(self._port)
        if found and not self._launched:
            self._adopt(found)
        if found is None:
            raise UnavailableError(
                f"port {self._port} belongs to a container, a tunnel or another user"
            )
        self._tree.refresh()
        self._tree.departed.clear()  # Helpers come and go while a server boots.
        self._note_alive(self._readings(), at_boot=True)
        return f"pid {found.pid} and its children"

    async def run(self) -> None:
        while True:
            self.poll()
            await asyncio.sleep(1)

    def poll(self) -> None:
        self._tree.refresh()
        while self._tree.departed:
            process, name = self._tree.departed.pop(0)
            if process == self._root:
                self._root = None
                self._sink(
                    ServerExited(f"The server (pid {process.pid}) is gone.", source="process")
                )
            elif process.pid != self._tree.launched:  # Its exit is reported with its status.
                self._exits.report(process, name)
        if not self._launched and self._root is None and self._port is not None:
            self._adopt(self._tree.note_listener(self._port))
        if readings := self._readings():
            self._note_alive(readings)
            memory, allocated, cpu, stopped = map(sum, zip(*readings.values(), strict=True))
            values = {"memory_mib": round(memory, 1), "cpu_percent": cpu, "stopped": stopped}
            values["allocated_mib"] = round(allocated, 1)
            values["free_mib"] = psutil.virtual_memory().available >> 20
            self._sink(Sample("process", values | {"count": len(readings)} | self._host(cpu)))

    def close(self) -> None:
        self._exits.close()

    def _note_alive(self, readings: dict[psutil.Process, Usage], at_boot: bool = False) -> None:
        self._exits.note_alive({p: reading[0] for p, reading in readings.items()}, at_boot)

    def _host(self, server_percent: float) -> dict[str, float]:
        """Returns the share of the cores that is busy, and the share that other programs use."""
        cores = os.sched_getaffinity(0)
        busy = [load for n, load in enumerate(psutil.cpu_percent(percpu=True)) if n in cores]
        others = max(0, sum(busy) - server_percent - self._harness.cpu_percent())
        whole = 100 * max(1, len(busy))
        values = {"host_busy": sum(busy) / whole, "host_others": others / whole}
        now, waited = time.monotonic(), sum(map(_seconds_waited, self._tree.members))
        if waited and self._waited:  # This is how long its threads waited for a core.
            values["starved"] = max(0, waited - self._waited[1]) / (now - self._waited[0])
        self._waited = now, waited
        return {name: round(value, 2) for name, value in values.items()}

    def _adopt(self, root: psutil.Process | None) -> None:
        self._root = root
        if root is not None:
            self._tree.add(root)

    def _readings(self) -> dict[psutil.Process, Usage]:
        readings: dict[psutil.Process, Usage] = {}
        for process in list(self._tree.members):
            with contextlib.suppress(psutil.Error):
                stopped = process.status() == psutil.STATUS_STOPPED
                readings[process] = *_memory_mib(process), process.cpu_percent(), stopped
        return readings
