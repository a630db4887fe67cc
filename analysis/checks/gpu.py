"""`gpu`: the server's GPU reported a fault. If the server dies of it, it is part of that crash."""

from collections import deque

from repro.analysis.checks.base import Check, FaultKind, Finding, Severity, Verdict
from repro.analysis.checks.crash import fatal_signature
from repro.analysis.checks.reproduction import RecordedFault, Reproduction, UncheckableError
from repro.core.events import Event, FatalLine, GpuEvent, KernelEvent, MonitorStatus, Sample, Xid
from repro.core.record import RunInfo
from repro.monitors import xid
from repro.monitors.logs.fatal_rules import CUDA_CAUSES
from repro.monitors.ownership import OURS, UNCLEAR

DUPLICATE_SECONDS = 1.5  # An event from NVML waits this long for the kernel's line.
CLEANUP = 45  # This Xid is also logged when any process is killed, so alone it means nothing.
# The finding with the higher weight names the fault. A secondary one follows from an earlier error.
SECONDARY, PRIMARY = 0, 1


def are_duplicates(kernel: KernelEvent, nvml: KernelEvent) -> bool:
    """Whether the kernel log and NVML report the same Xid. Only the kernel names a process."""
    same = (kernel.kind, kernel.xid, kernel.pci) == (nvml.kind, nvml.xid, nvml.pci)
    return same and abs(kernel.t - nvml.t) < 3 * DUPLICATE_SECONDS


class Gpu(Check):
    """An Xid, an ECC error or another GPU fault belongs to this server, which survives it.

    It passes only if a GPU that the server may be using was watched.
    """

    name = "gpu"
    kind = FaultKind(
        "gpu",
        rank=30,
        happened="The server's GPU reported a fault",
        grounds="The driver reported it for a GPU or a process of this server.",
        severity=Severity.FATAL,
        noun="GPU fault",
        lasting=True,
    )
    needs_traffic = False

    def __init__(self, info: RunInfo) -> None:
        super().__init__(info)
        self._sources: set[str] = set()
        self._from_kernel: deque[GpuEvent] = deque(maxlen=256)
        self._from_nvml: deque[GpuEvent] = deque()
        self._unclear = 0
        self._has_gpu = bool(info.options.gpus)
        # By card: whether the server is on it, or None if NVML cannot tell.
        self._used: dict[str, float | None] = {}

    def on_sample(self, sample: Sample) -> None:
        if sample.source == "gpu" and not self._used.get(sample.device):
            self._used[sample.device] = sample.values.get("used_by_server")
        self._judge_nvml_events(self.now - DUPLICATE_SECONDS)

    def on_event(self, event: Event) -> None:
        self._judge_nvml_events(self.now - DUPLICATE_SECONDS)
        if isinstance(event, MonitorStatus) and (name := event.name) in ("kernel log", "NVML"):
            its_host = name == "kernel log" and self.info.options.kernel_log_cmd
            if event.working and (its_host or not self.info.remote):
                self._sources.add(name)
                self._has_gpu |= name == "NVML" or event.gpu
            else:
                self._sources.discard(name)
        elif isinstance(event, GpuEvent) and event.source == "nvml":
            self._from_nvml.append(event)
        elif isinstance(event, GpuEvent):
            self._from_kernel.append(event)
            self._judge(event)
        elif isinstance(event, FatalLine) and event.cause in CUDA_CAUSES:
            self._add(event, f"The server logged: {event.text}", fatal_signature(event), SECONDARY)

    def finish(self) -> None:
        self._judge_nvml_events(float("inf"))

    def _judge_nvml_events(self, before: float) -> None:
        """NVML's events wait for the kernel's line, which names the process."""
        while self._from_nvml and self._from_nvml[0].t < before:
            event = self._from_nvml.popleft()
            if not any(are_duplicates(kernel, event) for kernel in self._from_kernel):
                self._judge(event)

    def _judge(self, event: GpuEvent) -> None:
        code = event.xid if isinstance(event, Xid) else None
        self._unclear += event.owner == UNCLEAR and code != CLEANUP
        if event.owner != OURS or code == CLEANUP:
            return
        # One bad access gives 13 or 31, by where it lands.
        signature = event.kind if code is None else f"xid {'13/31' if code in (13, 31) else code}"
        weight = SECONDARY if code and xid.look_up(code).follows_another else PRIMARY
        where = f"GPU {event.pci}: " if event.pci else ""
        self._add(event, f"{where}{event.meaning}", signature, weight)

    def _add(self, event: Event, summary: str, signature: str, weight: int) -> None:
        self.findings.append(
            Finding(kind="gpu", t=event.t, summary=summary, signature=signature, weight=weight)
        )

    def otherwise(self) -> tuple[Verdict, str]:
        if self._unclear:
            return Verdict.UNKNOWN, "a GPU fault was reported that may not be this server's"
        if not self._sources:
            return Verdict.UNKNOWN, "neither the kernel log nor NVML of the server's host was read"
        if not self._has_gpu:
            return Verdict.UNKNOWN, "no GPU was seen on the server's host; --gpus can name one"
        if set(self._used.values()) == {0} and not self.info.options.gpus:
            return Verdict.UNKNOWN, "NVML shows the server on none of this machine's GPUs"
        return Verdict.PASS, f"nothing of this server's in: {', '.join(sorted(self._sources))}"

    @classmethod
    def reproduction(cls, fault: RecordedFault) -> Reproduction:
        raise UncheckableError("only the GPU's own log shows the GPU fault")
