"""Joins or starts a Ray cluster, and carries a boot's surroundings to one of its nodes."""

import contextlib
import importlib.util
import logging
import os
import socket
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self
from unittest import mock

from msgspec.structs import replace

from repro import __version__
from repro.core.options import Options, SetupError
from repro.core.record import write_whole
from repro.experiments.jobs import LostError
from repro.runner import host

CORES = 2  # A boot takes one core for the server and one for its harness.
DEVICES = "CUDA_VISIBLE_DEVICES"
LOOPBACK = "127.0.0.1"
NO_REPORTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": f"http://{LOOPBACK}:9/",
}
NO_PROBE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # Ray reads this when it is imported.
LOCAL_NODE = {"node_ip_address": LOOPBACK, "include_dashboard": False}


@contextlib.contextmanager
def local_cluster(**head: Any) -> Iterator[Any]:
    """Starts a Ray cluster that contacts no other machine, and yields its `Cluster` object.

    Left alone, Ray probes an outside address to learn its own, asks for cloud metadata and sends a
    usage report, even with its statistics off. The variables that prevent this stay set until the
    cluster ends.
    """
    # TMPDIR may be too long a path for Ray's sockets.
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as home:
        # With this file present, Ray does not ask for cloud metadata.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        with mock.patch.dict(os.environ, NO_REPORTS | NO_PROBE, HOME=home, RAY_TMPDIR=home):
            from ray.cluster_utils import Cluster

            cluster = Cluster()
            try:
                cluster.add_node(**LOCAL_NODE, **head)
                yield cluster
            finally:
                cluster.shutdown()


def _connect(address: str, stack: contextlib.ExitStack) -> Any:
    """Returns the `ray` module, joined to the cluster until the stack closes."""
    if importlib.util.find_spec("ray") is None:
        raise SetupError("--ray needs Ray. Install it: pip install 'ray>=2.40'")
    if address == "local":
        address = stack.enter_context(local_cluster(**_this_machine())).address
    else:
        here = address != "auto" and host.is_loopback(address.rpartition("//")[2])
        os.environ.update(NO_REPORTS | (NO_PROBE if here else {}))
    import ray

    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise SetupError(f"Cannot join the Ray cluster at {address}: {error}") from error
    stack.callback(ray.shutdown)
    return ray


class Capacity(NamedTuple):
    node: str
    cores: float
    gpus: float


class RayCluster:
    """A joined cluster. `gpus` is how many each boot gets; by default one, if there are any."""

    def __init__(self, address: str, gpus: int | None) -> None:
        # A cluster on this machine changes our environment, so its boots get the earlier one.
        self.environment = dict(os.environ) if address == "local" else None
        with contextlib.ExitStack() as stack:
            self.ray = _connect(address, stack)
            has_gpus = self.ray.cluster_resources().get("GPU", 0) >= 1
            self.gpus = int(has_gpus) if gpus is None else gpus
            if not self.nodes():
                raise SetupError(f"No node of the Ray cluster has a CPU and {self.gpus} GPUs.")
            self._stack = stack.pop_all()

    def nodes(self) -> list[Capacity]:
        """The nodes that can run a boot now."""
        found = (
            Capacity(node["NodeID"], *(node["Resources"].get(name, 0) for name in ("CPU", "GPU")))
            for node in self.ray.nodes()
            if node["Alive"]
        )
        return [each for each in found if each.cores and each.gpus >= self.gpus]

    def result(self, task: Any, where: str = "a Ray node") -> Any:
        """Raises LostError if the task's worker died, and SetupError if the task itself failed."""
        errors = self.ray.exceptions
        try:
            return self.ray.get(task)
        except errors.RayError as error:
            cause = error.cause if isinstance(error, errors.RayTaskError) else None
            if isinstance(cause, Exception) and not isinstance(cause, LostError):
                hint = " Install repro on every node." * isinstance(cause, ImportError)
                raise SetupError(f"On {where}: {cause}{hint}") from error
            raise LostError from error

    def leave(self, tasks: Collection[Any], last: Callable[[], object] = lambda: None) -> None:
        """Cancels the tasks, each of which stops its server, and then calls `last`."""
        with self._stack, contextlib.suppress(self.ray.exceptions.RayError):
            for task in tasks:
                self.ray.cancel(task)
            self.ray.wait(list(tasks), num_returns=len(tasks) or 1, timeout=30)
            last()


def _this_machine() -> dict[str, int]:
    return {"num_cpus": len(os.sched_getaffinity(0)), "num_gpus": host.visible_gpus()}


def pack(folder: Path, names: Collection[str]) -> dict[str, bytes]:
    """Compresses those of the named files that the folder has, for their way to another machine."""
    present = (folder / name for name in names if (folder / name).is_file())
    return {path.name: zlib.compress(path.read_bytes(), 1) for path in present}


def unpack(files: dict[str, bytes], folder: Path, names: Collection[str]) -> None:
    """Only the named files are written, whatever the other machine sent."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in files.keys() & {*names}:
        write_whole(folder / name, zlib.decompress(files[name]))


def read_inputs(options: Options) -> dict[str, bytes]:
    own = [name for name in options.workload if name.endswith(".py")]
    names = [*options.traffic_files.values(), *options.check, *own]
    return {name: Path(name).read_bytes() for name in names}


def _with_inputs(options: Options, inputs: dict[str, bytes], folder: Path) -> Options:
    placed = {}
    for number, (name, data) in enumerate(inputs.items()):
        path = folder / str(number) / Path(name).name
        path.parent.mkdir()
        path.write_bytes(data)
        placed[name] = str(path)
    return replace(
        options,
        **{option: placed[name] for option, name in options.traffic_files.items()},
        check=tuple(placed[name] for name in options.check),
        workload=tuple(placed.get(name, name) for name in options.workload),
    )


@dataclass(frozen=True)
class Origin:
    """What a node needs to know of the machine that gave the command."""

    version: str
    directory: str
    inputs: dict[str, bytes]  # The user's files, by the paths in the options.
    environment: dict[str, str] | None  # If given, it replaces the node's own.

    @classmethod
    def here(cls, options: Options, environment: dict[str, str] | None) -> Self:
        return cls(__version__, str(Path.cwd()), read_inputs(options), environment)

    @contextlib.contextmanager
    def on_this_node(self, options: Options) -> Iterator[tuple[Options, dict[str, str], Path]]:
        """Yields the options and the environment for a boot here, and a scratch folder."""
        if self.version != __version__:
            raise SetupError(
                f"{socket.gethostname()} has repro {__version__}, and this machine {self.version}."
            )
        # If the nodes share this folder, relative commands work.
        with contextlib.suppress(OSError):
            os.chdir(self.directory)
        environment = dict(self.environment or os.environ)
        with tempfile.TemporaryDirectory(prefix="repro-boot-") as scratch:
            options = _with_inputs(options, self.inputs, Path(scratch))
            # Ray granted us these GPUs. The node's others belong to other boots.
            if DEVICES in os.environ:
                environment[DEVICES] = os.environ[DEVICES]
                granted = tuple(filter(None, os.environ[DEVICES].split(",")))
                options = replace(options, gpus=granted or options.gpus)
            yield options, environment, Path(scratch)
