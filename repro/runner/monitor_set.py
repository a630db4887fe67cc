"""Starts the monitors that suit a server, and collects evidence before the server is stopped."""

import asyncio
import contextlib
import shutil
import sys
from pathlib import Path

from repro.client.http import Client
from repro.core.events import Gap, LogTail, Probed, SettingsStated, Stacks
from repro.core.options import SetupError
from repro.monitors import settings
from repro.monitors.base import MonitorGroup, UnavailableError
from repro.monitors.kernel import KernelLog
from repro.monitors.liveness import Liveness
from repro.monitors.logs.command_source import CommandSource
from repro.monitors.logs.engine_log import EngineLog, LogReader
from repro.monitors.logs.sources import FileSource
from repro.monitors.metrics import Metrics
from repro.monitors.nvml import Nvml, resolve_gpus, resolve_instances
from repro.monitors.ownership import Ownership
from repro.monitors.processes import Processes, ProcessTree
from repro.monitors.rate_limit import RateLimitedSink
from repro.process import run_briefly
from repro.runner.host import port_of
from repro.runner.run import Run
from repro.servers import DIALECTS
from repro.servers.dialect import Settings

# We chose to dump the stacks of this many processes at most, to keep a report readable.
MAX_DUMPS = 8
# We chose this because an info route, such as `/server_info`, can be slower than others.
INFO_SECONDS = 30
# We chose to wait this long for the Xid and the last log lines, which trail a fault.
STRAGGLER_SECONDS = 0.7


def find_py_spy() -> str | None:
    return shutil.which("py-spy") or shutil.which("py-spy", path=Path(sys.executable).parent)


class MonitorSet:
    def __init__(self, run: Run, client: Client | None, launched: bool) -> None:
        self._run, self._client, self._launched = run, client, launched
        options = run.options
        self.tree = ProcessTree()
        self.ownership = Ownership(self.tree, run.info.remote, bool(options.kernel_log_cmd))
        self._sink = RateLimitedSink(run.add)  # This is for the monitors whose input can flood.
        self.nvml = Nvml(self._sink, self.ownership)
        self.logs: list[LogReader] = []
        self._followed: list[EngineLog] = []
        self._group = MonitorGroup(run.add)
        self._polled: list[Liveness | Metrics] = []
        self._processes: Processes | None = None
        self._excerpted: dict[LogReader, int] = {}

    def new_log(self) -> LogReader:
        """An attached server may log its users' prompts, so only fault excerpts are kept."""
        self.logs.append(LogReader(self._sink, self._run.log if self._launched else None))
        return self.logs[-1]

    async def watch_machine(self) -> None:
        run, options = self._run, self._run.options
        await self._group.start(self.nvml)
        self.nvml.share.note_launch()
        try:
            if options.gpus:
                local = [] if run.info.remote else self.nvml.gpus
                self.ownership.named_gpus = resolve_gpus(list(options.gpus), local)
                self.ownership.named_instances = resolve_instances(list(options.gpus), local)
        except ValueError as error:
            raise SetupError(str(error)) from error
        gpus = ", ".join(f"{gpu.name} at {gpu.pci}" for gpu in self.nvml.gpus)
        run.info.hardware |= {"gpus": gpus, "driver": self.nvml.driver}
        run.save()
        await self._group.start(KernelLog(self._sink, self.ownership, options.kernel_log_cmd))

    async def watch_logs(self) -> None:
        options = self._run.options
        logs = self._followed
        if options.log:
            logs.append(EngineLog(FileSource(Path(options.log)), self.new_log(), self._launched))
        if options.log_cmd:  # A container that we launch may not exist yet.
            source = CommandSource(options.log_cmd, may_fail_at_first=self._launched)
            logs.append(EngineLog(source, self.new_log()))
        if self._launched:
            self._group.report(EngineLog.name, True, "the server's output")
        elif not logs:
            self._group.report(EngineLog.name, False, "give --log FILE or --log-cmd COMMAND")
        await self._group.start(*logs)

    async def finish_reading_logs(self) -> None:
        """A log that floods may be ahead of its reader, with a fatal line in the unread part."""
        for log in self._followed:
            try:
                if log in self._group:
                    await log.catch_up()
            except UnavailableError as error:
                self._group.give_up(log, error)

    def unread_log(self) -> str | None:
        """Says why a log that the user named was not read, or returns None if all were."""
        named = [EngineLog.name]
        if self._run.options.kernel_log_cmd:
            named.append(KernelLog.name)
        problems = ((name, self._group.problem(name)) for name in named)
        return next((f"the {name} was not read: {why}" for name, why in problems if why), None)

    def note_unread_log(self) -> None:
        if problem := self.unread_log():
            self._run.emit(Gap(f"{problem[0].upper()}{problem[1:].rstrip('.')}."))

    async def watch_server(self) -> None:
        """Call this once the server is ready, and again to retry the monitors that failed."""
        assert self._client
        run, client, first = self._run, self._client, self._processes is None
        port = None if run.info.remote else port_of(client.url)
        self._processes = self._processes or Processes(run.add, self.tree, port, self._launched)
        self._polled = self._polled or [Liveness(run.add, client.get), Metrics(run.add, client.get)]
        await self._group.start(
            *(m for m in (self._processes, *self._polled) if m not in self._group)
        )
        if self._launched and first:
            await self._sample_gpus()
            self.nvml.share.note_ready()

    async def _sample_gpus(self) -> None:
        with contextlib.suppress(UnavailableError):  # The monitor's own next reading reports it.
            if self.nvml in self._group:
                await self.nvml.sample()

    async def read_settings(self, dialect: str) -> None:
        assert self._client
        found: Settings = {"dialect": dialect}
        for alternatives in DIALECTS[dialect].info_routes:
            for route in alternatives.split("|"):
                if document := await self._client.get_json(route, INFO_SECONDS):
                    found |= settings.from_document(document)
                    break
        self._run.emit(SettingsStated("The server's routes state settings.", found))

    async def look_now(self) -> None:
        """Polls every monitor at once, without waiting for its next turn."""
        await self.finish_reading_logs()
        if self._processes and self._processes in self._group:
            self._processes.poll()
        await asyncio.gather(*(m.poll() for m in self._polled if m in self._group))

    async def meter(self, memory: bool) -> dict[str, float]:
        """Reads the metrics now, records them and returns them. With `memory`, samples that too."""
        if memory and self._processes and self._processes in self._group:
            self._processes.poll()
        if memory:
            await self._sample_gpus()
        for monitor in self._polled:
            if isinstance(monitor, Metrics) and monitor in self._group:
                return await monitor.poll()
        return {}

    async def take_evidence(self, hung: bool) -> None:
        run = self._run
        if hung and self._client:
            status, _ = await self._client.get("/health", timeout=3)
            answer = f"answers {status}" if status > 0 else "does not answer"
            run.emit(Probed(f"/health {answer}."))
            await self._dump_stacks()
        tails: list[str] = []
        for log in self.logs:
            log.catch_up()
            tails += log.excerpt
            fresh, self._excerpted[log] = log.lines - self._excerpted.get(log, 0), log.lines
            if fresh and not self._launched:
                run.log(list(log.tail)[-fresh:])
        if tails:
            run.emit(LogTail("\n".join(tails)))

    async def stop(self) -> None:
        await self._group.stop()
        for log in self.logs:
            log.catch_up()

    async def _dump_stacks(self) -> None:
        if not (py_spy := find_py_spy()):
            return
        pids = [process.pid for process in self.tree.members][:MAX_DUMPS]
        commands = ([py_spy, "dump", "--nonblocking", "--pid", str(pid)] for pid in pids)
        dumps = await asyncio.gather(*(run_briefly(command, 5) for command in commands))
        if text := "\n\n".join(dump.rstrip("\n") for status, dump in dumps if status == 0):
            self._run.emit(Stacks(text))
