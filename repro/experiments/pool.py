"""Runs an experiment's boots: one after another on this machine, or as tasks on a Ray cluster."""

import contextlib
import dataclasses
import secrets
import shutil
import tempfile
import time
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from repro.core.options import SetupError
from repro.experiments.cluster import CORES, Origin, RayCluster, pack, unpack
from repro.experiments.folders import RUN_FILES
from repro.experiments.jobs import Job, JobResult, LostError, run_here

Say = Callable[[str], None]
MayStart = Callable[[Job], bool]
MOST_LOSSES = 4  # A boot that is lost this often ends the experiment.


class BootPool(ABC):
    def __init__(self, folder: Path, say: Say) -> None:
        self._folder, self._say = folder, say
        self._losses: dict[str, int] = {}

    @property
    def width(self) -> int:
        """How many boots can run at once."""
        return 1

    @abstractmethod
    def run(self, jobs: list[Job], may_start: MayStart = lambda _: True) -> Iterator[JobResult]:
        """Yields each boot as it ends. One whose harness or node was lost is run again."""

    @abstractmethod
    def close(self) -> None: ...

    def _new_folder(self, job: Job) -> Path:
        """Returns an unused name, so that an earlier attempt's folder is kept."""
        names = (job.name if n == 1 else f"{job.name}.{n}" for n in count(1))
        return next(self._folder / name for name in names if not (self._folder / name).exists())

    def _lose(self, job: Job, why: str) -> None:
        self._losses[job.name] = self._losses.get(job.name, 0) + 1
        if self._losses[job.name] >= MOST_LOSSES:
            raise SetupError(f"The boot {job.name} was lost {MOST_LOSSES} times: {why}.")
        self._say(f"{job.name} was lost, as {why}. It does not count, and is run again.")


class LocalPool(BootPool):
    def __init__(self, folder: Path, say: Say) -> None:
        super().__init__(folder, say)
        self._worktree_dir = folder / ".worktrees"
        self.close()  # A checkout that a killed run left may be half built.

    def run(self, jobs: list[Job], may_start: MayStart = lambda _: True) -> Iterator[JobResult]:
        for job in jobs:
            while may_start(job):
                try:
                    done = run_here(job, self._new_folder(job), self._worktree_dir)
                except LostError as error:
                    self._lose(job, str(error))
                else:
                    yield done
                    break

    def close(self) -> None:
        shutil.rmtree(self._worktree_dir, ignore_errors=True)


DISTRUST_SECONDS = 60  # Ray lists a dead node as alive for a while.
VACANCY_SECONDS = 300  # With no node left, we wait this long for one to come back.


@dataclass
class Node:
    id: str
    name: str
    slots: int
    cores: float  # The cores that each boot gets.
    running: int = 0
    waiting: deque[Job] = field(default_factory=deque)
    distrusted_until: float = 0


class RayPool(BootPool):
    """Runs boots as Ray tasks. We choose each one's node, so that every node runs all arms."""

    def __init__(
        self, folder: Path, say: Say, address: str, gpus: int | None, one_a_node: bool
    ) -> None:
        super().__init__(folder, say)
        self._one_a_node, self._experiment = one_a_node, secrets.token_hex(8)
        self._nodes: dict[str, Node] = {}
        self._tasks: dict[Any, tuple[Job, Node]] = {}
        self._teams: Counter[str] = Counter()  # How many teams each node has been given.
        self._cluster = RayCluster(address, gpus)
        self._ray, self._gpus = self._cluster.ray, self._cluster.gpus
        self._survey()
        say(f"Ray runs up to {self.width} boots at once, on {len(self._nodes)} node(s).")

    @property
    def width(self) -> int:
        return max(1, sum(node.slots for node in self._nodes.values()))

    def run(self, jobs: list[Job], may_start: MayStart = lambda _: True) -> Iterator[JobResult]:
        waiting, served = deque(jobs), time.monotonic()
        while waiting or self._tasks or any(node.waiting for node in self._nodes.values()):
            self._dispatch(waiting, may_start)
            if not self._tasks:
                if time.monotonic() - served > VACANCY_SECONDS:
                    raise SetupError("The Ray cluster has no node left. The same command resumes.")
                time.sleep(1 if waiting else 0)
                continue
            for task in self._ray.wait(list(self._tasks), timeout=1)[0]:
                if done := self._collect(task, waiting):
                    yield done
            served = time.monotonic()

    def close(self) -> None:
        def tidy() -> None:
            tasks = (
                self._task(remove_worktrees, node, num_cpus=0) for node in self._nodes.values()
            )
            self._ray.get([task.remote(self._experiment) for task in tasks], timeout=30)

        self._cluster.leave(self._tasks, tidy)

    def _survey(self) -> dict[str, Node]:
        known, self._nodes = self._nodes, {}
        for key, cores, gpus in self._cluster.nodes():
            slots = int(gpus // self._gpus if self._gpus else max(1, cores // CORES))
            slots = 1 if self._one_a_node else slots
            share = min(CORES, int(100 * cores / slots) / 100)
            self._nodes[key] = known.get(key, Node(key, key[:8], slots, int(share) or share))
        return self._nodes

    def _dispatch(self, waiting: deque[Job], may_start: MayStart) -> None:
        before = list(self._nodes.values())
        nodes = list(self._survey().values())
        for gone in (node for node in before if node.id not in self._nodes):
            _hand_back(gone, waiting)
        nodes = [node for node in nodes if node.distrusted_until < time.monotonic()] or nodes
        while free := [n for n in nodes if n.running < n.slots and (n.waiting or waiting)]:
            node = min(free, key=lambda n: (not n.waiting, n.running / n.slots, self._teams[n.id]))
            if not node.waiting:
                self._teams[node.id] += 1
                node_group = waiting[0].node_group
                while waiting and waiting[0].node_group == node_group:
                    node.waiting.append(waiting.popleft())
            if may_start(job := node.waiting.popleft()):
                self._start(job, node)

    def _start(self, job: Job, node: Node) -> None:
        sent = RemoteJob(job, self._experiment, Origin.here(job.options, self._cluster.environment))
        task = self._task(run_on_node, node, num_cpus=node.cores, num_gpus=self._gpus)
        self._tasks[task.remote(sent)] = job, node
        node.running += 1

    def _task(self, function: Any, node: Node, **needs: float) -> Any:
        pinned = self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node.id, False)
        return self._ray.remote(scheduling_strategy=pinned, max_retries=0, **needs)(function)

    def _collect(self, task: Any, waiting: deque[Job]) -> JobResult | None:
        job, node = self._tasks.pop(task)
        node.running -= 1
        try:
            done, files = self._cluster.result(task, f"the Ray node {node.name}")
        except LostError:
            self._lose(job, f"its worker on the node {node.name} died")
            node.distrusted_until = time.monotonic() + DISTRUST_SECONDS
            node.waiting.appendleft(job)
            _hand_back(node, waiting)
            return None
        folder = self._new_folder(job) if files else None
        if folder:
            unpack(files, folder, RUN_FILES)
        return JobResult(job, folder, done.seconds, done.build_seconds, done.build_log, node.name)


def _hand_back(node: Node, waiting: deque[Job]) -> None:
    waiting.extendleft(reversed(node.waiting))
    node.waiting.clear()


@dataclass(frozen=True)
class RemoteJob:
    """A job, with all that a node needs in order to run it."""

    job: Job
    experiment: str  # It names the node's folder of worktrees.
    origin: Origin


def _worktree_dir(experiment: str) -> Path:
    return Path(tempfile.gettempdir(), f"repro-worktrees-{experiment}")


def run_on_node(sent: RemoteJob) -> tuple[JobResult, dict[str, bytes]]:
    """Runs one boot on a Ray node, and returns the files of its folder, compressed."""
    with sent.origin.on_this_node(sent.job.options) as (options, environment, scratch):
        job, folder = dataclasses.replace(sent.job, options=options), Path(scratch, "run")
        done = run_here(job, folder, _worktree_dir(sent.experiment), environment)
        return done, pack(folder, RUN_FILES)


def remove_worktrees(experiment: str) -> None:
    shutil.rmtree(_worktree_dir(experiment), ignore_errors=True)


def open_pool(
    folder: Path, say: Say, ray: str | None, gpus: int | None, one_a_node: bool = False
) -> contextlib.AbstractContextManager[BootPool]:
    """`one_a_node` is for servers with a fixed port, or one install for the whole machine."""
    if ray is None:
        if gpus is not None:
            raise SetupError("--gpus-per-boot needs --ray. Without it, boots run in turn.")
        return contextlib.closing(LocalPool(folder, say))
    return contextlib.closing(RayPool(folder, say, ray, gpus, one_a_node))
