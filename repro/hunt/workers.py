"""Runs a hunt's tasks side by side: as processes on this machine, or on a Ray cluster."""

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

from repro.experiments.cluster import CORES, Origin, RayCluster, pack, unpack
from repro.experiments.folders import RUN_FILES
from repro.experiments.jobs import LostError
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
        self._cluster, self._one_a_node = RayCluster(address, gpus), one_a_node
        self._ray, self._gpus = self._cluster.ray, self._cluster.gpus
        self._running: dict[Any, Path] = {}

    @property
    def _cores(self) -> float:
        """A task that needs more than half of any node's cores has its node to itself."""
        sizes = [node.cores for node in self._cluster.nodes()] or [CORES]
        return max(sizes) // 2 + 1 if self._one_a_node else min(CORES, *sizes)

    @property
    def width(self) -> int:
        each = self._cores
        return sum(
            int(min(cores // each, gpus // self._gpus if self._gpus else cores))
            for _, cores, gpus in self._cluster.nodes()
        )

    def start(self, task: Task, folder: Path) -> None:
        remote = self._ray.remote(num_cpus=self._cores, num_gpus=self._gpus, max_retries=0)
        origin = Origin.here(task.options, self._cluster.environment)
        self._running[remote(run_on_node).remote(task, pack(folder, FILES), origin)] = folder

    def ended(self) -> dict[Path, Ending]:
        time.sleep(POLL_SECONDS)
        running, endings = list(self._running), {}
        for done in self._ray.wait(running, num_returns=len(running) or 1, timeout=0)[0]:
            folder = self._running.pop(done)
            try:
                endings[folder], files = self._cluster.result(done)
                unpack(files, folder, FILES)
            except LostError:
                endings[folder] = Ending(INTERRUPTED)
        return endings

    def close(self) -> None:
        self._cluster.leave(self._running)
