"""NVML readings and Xid events. Its calls can block for good, so they run in daemon threads."""

import asyncio
import contextlib
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

import pynvml

from repro.core.events import Gap, Sample, Sink, Throttle
from repro.monitors.base import UnavailableError
from repro.monitors.logs.kernel_lines import KernelFinding, pci_address
from repro.monitors.ownership import GpuProcess, GpuShare, Instance, Ownership

T = TypeVar("T")
CALL_TIMEOUT = 15  # We chose this many seconds as far beyond any healthy call, even on a busy GPU.
XID_EVENT = 8  # This constant, the next and the bits of `THROTTLES` are from nvml.h.
NO_INSTANCE = 0xFFFFFFFF
_WITH_INSTANCE = re.compile(r"(?:MIG-(?=GPU-))?([^/]+)/(\d{1,9})(?:/\d+)?")
THROTTLES = {0x8: "hardware slowdown", 0x20: "heat", 0x40: "critical heat", 0x80: "power brake"}


class BlockedError(UnavailableError):
    """An NVML call did not return. Its thread is left behind."""


@dataclass(frozen=True)
class Gpu:
    index: int
    pci: str
    name: str
    uuid: str
    handle: Any
    # This holds MIG's GPU instance ids, by UUID and by "GPU index:MIG index".
    instances: dict[str, int]


async def _call(function: Callable[[], T]) -> T:
    result: Future[T] = Future()

    def work() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(function())
            except Exception as error:
                result.set_exception(error)

    threading.Thread(target=work, name="nvml", daemon=True).start()
    try:
        # `wait_for` would swallow a cancellation that comes just as the call returns.
        async with asyncio.timeout(CALL_TIMEOUT):
            return await asyncio.wrap_future(result)
    except TimeoutError:
        raise BlockedError(f"an NVML call did not return within {CALL_TIMEOUT} s") from None
    except pynvml.NVMLError as error:
        raise UnavailableError(str(error)) from error


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _list_gpus() -> list[Gpu]:
    pynvml.nvmlInit()
    gpus = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        with contextlib.suppress(pynvml.NVMLError):  # One lost card must not hide the others.
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            pci = pci_address(_text(pynvml.nvmlDeviceGetPciInfo(handle).busId))
            name, uuid = pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetUUID(handle)
            gpus.append(
                Gpu(index, pci, _text(name), _text(uuid), handle, _instances(index, handle))
            )
    return gpus


def _instances(index: int, handle: Any) -> dict[str, int]:
    found = {}
    with contextlib.suppress(pynvml.NVMLError):
        for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
            with contextlib.suppress(pynvml.NVMLError):  # A slot may be empty.
                device = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot)
                instance = pynvml.nvmlDeviceGetGpuInstanceId(device)
                found[_text(pynvml.nvmlDeviceGetUUID(device))] = found[f"{index}:{slot}"] = instance
    return found


def _instance_of(report: object) -> int | None:
    instance = getattr(report, "gpuInstanceId", None)
    return None if instance == NO_INSTANCE else instance


def _describe(process: object) -> GpuProcess:
    used = getattr(process, "usedGpuMemory", None)
    return GpuProcess(_instance_of(process), used and used / 2**20)


def _read(gpu: Gpu) -> tuple[dict[str, float], dict[int, GpuProcess] | None]:
    """Returns the readings that this card supports, and its processes if it lists them."""
    handle = gpu.handle
    reasons = getattr(pynvml, "nvmlDeviceGetCurrentClocksEventReasons", None)
    readers: dict[str, Callable[[], float]] = {
        "utilisation": lambda: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu,
        "memory_mib": lambda: pynvml.nvmlDeviceGetMemoryInfo(handle).used >> 20,
        "free_mib": lambda: pynvml.nvmlDeviceGetMemoryInfo(handle).free >> 20,
        "temperature": lambda: pynvml.nvmlDeviceGetTemperature(handle, 0),
        "power_w": lambda: pynvml.nvmlDeviceGetPowerUsage(handle) / 1000,
        "sm_clock_mhz": lambda: pynvml.nvmlDeviceGetClockInfo(handle, 1),
        "throttle": lambda: (reasons or pynvml.nvmlDeviceGetCurrentClocksThrottleReasons)(handle),
        "ecc_uncorrected": lambda: pynvml.nvmlDeviceGetTotalEccErrors(handle, 1, 0),
        "remap_failed": lambda: pynvml.nvmlDeviceGetRemappedRows(handle)[3],
    }
    values: dict[str, float] = {}
    for name, reader in readers.items():
        try:
            values[name] = reader()
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
                return {"lost": 1}, None
    with contextlib.suppress(pynvml.NVMLError):
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        return values, {process.pid: _describe(process) for process in processes}
    return values, None


def _resolve(name: str, gpus: list[Gpu]) -> tuple[str, int | None]:
    """Returns a PCI address, and a MIG instance if the name gives one."""
    for gpu in gpus:
        if name in gpu.instances:
            return gpu.pci, gpu.instances[name]
    divided = _WITH_INSTANCE.fullmatch(name)
    card, instance = (divided[1], int(divided[2])) if divided else (name, None)
    for gpu in gpus:
        if card == str(gpu.index) or (card[3:] and gpu.uuid.startswith(card)):
            return gpu.pci, instance
    try:
        return pci_address(card), instance
    except ValueError:
        example = "0000:3b:00 (`nvidia-smi --query-gpu=pci.bus_id --format=csv`)"
        if name.startswith("MIG-"):
            example = "0000:3b:00/5 for its GPU instance 5 (`nvidia-smi mig -lgi`)"
        raise ValueError(
            f"--gpus names {name!r}, which is no GPU that NVML shows here. Give its PCI "
            f"address, such as {example}."
        ) from None


def resolve_gpus(names: list[str], gpus: list[Gpu]) -> set[str]:
    """Turns `nvidia-smi` indices, UUIDs and PCI addresses into PCI addresses."""
    return {_resolve(name, gpus)[0] for name in names}


def resolve_instances(names: list[str], gpus: list[Gpu]) -> set[Instance]:
    """Returns the MIG instances that these names give."""
    resolved = (_resolve(name, gpus) for name in names)
    return {(pci, instance) for pci, instance in resolved if instance is not None}


class Nvml:
    name = "NVML"

    def __init__(self, sink: Sink, ownership: Ownership) -> None:
        self._sink, self._ownership = sink, ownership
        self.share = GpuShare(ownership)
        self.gpus: list[Gpu] = []
        self.driver: str | None = None
        self._events: Any = None
        self._last: dict[str, dict[str, float]] = {}

    async def open(self) -> str:
        try:
            return await self._open()
        except BlockedError as error:  # Unlike a missing driver, this may be the fault itself.
            self._sink(Gap(f"The GPU driver may be stuck: {error}.", source="nvml"))
            raise

    async def _open(self) -> str:
        self.gpus = await _call(_list_gpus)
        if not self.gpus:
            raise UnavailableError("NVML shows no GPU")
        self.driver = _text(await _call(pynvml.nvmlSystemGetDriverVersion))
        listening = await _call(self._register)
        await self.sample()
        names = ", ".join(gpu.name for gpu in self.gpus)
        return f"{names}; Xid events from {listening} of {len(self.gpus)}"

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            if self._events is not None:
                group.create_task(self._listen())
            while True:
                await asyncio.sleep(1)
                await self.sample()

    def close(self) -> None:
        """The event set is not freed, because a thread may still be waiting on it."""

    async def memory_in_use(self) -> dict[str, float]:
        readings = await _call(lambda: {gpu.pci: _read(gpu)[0] for gpu in self.gpus})
        return {pci: values.get("memory_mib", 0) for pci, values in readings.items()}

    def _register(self) -> int:
        registered = 0
        with contextlib.suppress(pynvml.NVMLError):
            events = pynvml.nvmlEventSetCreate()
            for gpu in self.gpus:
                with contextlib.suppress(pynvml.NVMLError):
                    if pynvml.nvmlDeviceGetSupportedEventTypes(gpu.handle) & XID_EVENT:
                        pynvml.nvmlDeviceRegisterEvents(gpu.handle, XID_EVENT, events)
                        self._events, registered = events, registered + 1
        return registered

    def _next_xid(self) -> KernelFinding | None:
        try:
            event = pynvml.nvmlEventSetWait_v2(self._events, 500)
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_TIMEOUT:
                return None
            raise
        code, pci = int(event.eventData), None
        with contextlib.suppress(pynvml.NVMLError):
            pci = pci_address(_text(pynvml.nvmlDeviceGetPciInfo(event.device).busId))
        text = f"Xid {code} on GPU {pci}"
        return KernelFinding(kind="xid", xid=code, pci=pci, instance=_instance_of(event), text=text)

    async def _listen(self) -> None:
        while True:
            try:
                finding = await _call(self._next_xid)
            except UnavailableError as error:  # The readings may still work, and show a lost card.
                self._sink(Gap(f"NVML's Xid events stopped: {error}.", source="nvml"))
                return
            if finding:
                self._sink(self._ownership.event("nvml", finding))

    async def sample(self) -> None:
        readings = await _call(lambda: {gpu.pci: _read(gpu) for gpu in self.gpus})
        self.share.note({pci: found for pci, (_, found) in readings.items() if found is not None})
        if (memory := self.share.memory_mib()) is not None:
            free = sum(
                v.get("free_mib", 0) for pci, (v, _) in readings.items() if self.share.uses(pci)
            )
            self._sink(Sample("server_gpus", {"gpu_memory_mib": memory, "gpu_free_mib": free}))
        for gpu in self.gpus:
            values = readings[gpu.pci][0]
            if (used := self.share.uses(gpu.pci)) is not None:
                values["used_by_server"] = int(used)
            self._sink(Sample("gpu", values, gpu.pci))
            if gpu.pci in self._last:
                self._compare(gpu, self._last[gpu.pci], values)
            self._last[gpu.pci] = self._last.get(gpu.pci, {}) | values

    def _compare(self, gpu: Gpu, before: dict[str, float], now: dict[str, float]) -> None:
        def report(kind: str, text: str) -> None:
            finding = KernelFinding(kind=kind, pci=gpu.pci, text=f"GPU {gpu.pci} {text}.")
            self._sink(self._ownership.event("nvml", finding))

        if "lost" in now and "lost" not in before:
            report("bus_lost", "no longer answers")
        for name, words in (
            ("ecc_uncorrected", "uncorrected ECC errors"),
            ("remap_failed", "a failed row remap"),
        ):
            if name in before and now.get(name, 0) > before[name]:
                report("ecc", f"newly reports {words}")
        fresh = int(now.get("throttle", 0)) & ~int(before.get("throttle", 0))
        if reasons := [words for bit, words in THROTTLES.items() if fresh & bit]:
            self._sink(Throttle(f"GPU {gpu.pci} slowed for {', '.join(reasons)}.", source="nvml"))
