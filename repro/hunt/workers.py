"""Runs a hunt's tasks side by side: as processes on this machine, or on a Ray cluster."""

import contextlib
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from subprocess import PIPE
from threading import Event
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from repro.core.options import SetupError
from repro.experiments.cluster import CORES, Origin, connect, pack, unpack
from repro.experiments.folders import RUN_FILES
from repro.experiments.worker import INTERRUPTED
from repro.hunt.tasks import LEARNED, Task
from repro.process import run_module
from repro.shrink.state import CANDIDATE, ISSUE, SCRIPT, SHRINK

FILES = (*RUN_FILES, LEARNED, SHRINK, SCRIPT, CANDIDATE, ISSUE)  # These travel with a task.
POLL_SECONDS = 0.2


class Ending(NamedTuple):
    status: int
    said: str = ""

    @property
    def lost(self) -> bool:
        """The worker was stopped or killed, so the task says nothing about the server."""
        return self.status == INTERRUPTED or self.status < 0


def _run(task: Task, folder: Path, env: Mapping[str, str] | None, stop: Event) -> Ending:
    arguments, given = ["repro.hunt.tasks", str(folder.absolute())], msgspec.json.encode(task)
    return Ending(*run_module(arguments, env, stdin=given, stdout=PIPE, must_end=stop.is_set))


class Workers(ABC):
    """A task is known by its folder."""

    @property
    @abstractmethod
    def width(self) -> int:
        """How many tasks can run at once."""

    @abstractmethod
    def start(self, task: Task, folder: Path) -> None: ...

    @abstractmethod
    def ended(self) -> dict[Path, Ending]:
        """Waits a moment, and returns the tasks that have ended since the last call."""

    @abstractmethod
    def close(self) -> None:
        """Stops the tasks that still run, and their servers."""


class LocalWorkers(Workers):
    def __init__(self, count: int) -> None:
        self._count, self._threads, self._stop = count, ThreadPoolExecutor(count), Event()
        self._running: dict[Path, Future[Ending]] = {}

    @property
    def width(self) -> int:
        return self._count

    def start(self, task: Task, folder: Path) -> None:
        self._running[folder] = self._threads.submit(_run, task, folder, None, self._stop)

    def ended(self) -> dict[Path, Ending]:
        time.sleep(POLL_SECONDS)
        done = [folder for folder, future in self._running.items() if future.done()]
        return {folder: self._running.pop(folder).result() for folder in done}

    def close(self) -> None:
        self._stop.set()
        self._threads.shutdown()


def run_on_node(
    task: Task, files: dict[str, bytes], origin: Origin
) -> tuple[Ending, dict[str, bytes]]:
    with origin.on_this_node(task.options) as (options, environment, scratch):
        unpack(files, folder := scratch / "run", FILES)
        ending = _run(replace(task, options=options), folder, environment, Event())
        return ending, pack(folder, FILES)


class RayWorkers(Workers):
    def __init__(self, address: str, gpus: int | None, one_a_node: bool) -> None:
        self._environment = dict(os.environ) if address == "local" else None
        self._running: dict[Any, Path] = {}
        self._one_a_node = one_a_node
        with contextlib.ExitStack() as stack:
            self._ray = connect(address, stack)
            has_gpus = self._ray.cluster_resources().get("GPU", 0) >= 1
            self._gpus = int(has_gpus) if gpus is None else gpus
            if not self.width:
                raise SetupError(f"No node of the Ray cluster has a CPU and {self._gpus} GPUs.")
            self._stack = stack.pop_all()

    def _nodes(self) -> list[tuple[float, float]]:
        """The cores and the GPUs of each node that can run a boot."""
        alive = (node["Resources"] for node in self._ray.nodes() if node["Alive"])
        found = ((each.get("CPU", 0), each.get("GPU", 0)) for each in alive)
        return [(cores, gpus) for cores, gpus in found if cores and gpus >= self._gpus]

    @property
    def _cores(self) -> float:
        """A task that needs more than half of any node's cores has its node to itself."""
        sizes = [cores for cores, _ in self._nodes()] or [CORES]
        return max(sizes) // 2 + 1 if self._one_a_node else min(CORES, *sizes)

    @property
    def width(self) -> int:
        each = self._cores
        return sum(
            int(min(cores // each, gpus // self._gpus if self._gpus else cores))
            for cores, gpus in self._nodes()
        )

    def start(self, task: Task, folder: Path) -> None:
        remote = self._ray.remote(num_cpus=self._cores, num_gpus=self._gpus, max_retries=0)
        origin = Origin.here(task.options, self._environment)
        self._running[remote(run_on_node).remote(task, pack(folder, FILES), origin)] = folder

    def ended(self) -> dict[Path, Ending]:
        time.sleep(POLL_SECONDS)
        running, errors, endings = list(self._running), self._ray.exceptions, {}
        for done in self._ray.wait(running, num_returns=len(running) or 1, timeout=0)[0]:
            folder = self._running.pop(done)
            try:
                endings[folder], files = self._ray.get(done)
                unpack(files, folder, FILES)
            except errors.RayError as error:
                cause = error.cause if isinstance(error, errors.RayTaskError) else None
                if isinstance(cause, Exception):
                    hint = " Install repro on every node." * isinstance(cause, ImportError)
                    raise SetupError(f"On a Ray node: {cause}{hint}") from error
                endings[folder] = Ending(INTERRUPTED)
        return endings

    def close(self) -> None:
        with self._stack, contextlib.suppress(self._ray.exceptions.RayError):
            for task in self._running:
                self._ray.cancel(task)
            # Each task stops its server before it ends.
            self._ray.wait(list(self._running), num_returns=len(self._running) or 1, timeout=30)
