"""Runs monitors so that none can end the run: one that fails says why, and the rest go on."""

import asyncio

from monitors.types import Event, Monitor, Sink, UnavailableError


class MonitorGroup:
    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._running: dict[Monitor, asyncio.Task[None]] = {}

    def __contains__(self, monitor: Monitor) -> bool:
        return monitor in self._running and not self._running[monitor].done()

    async def start(self, *monitors: Monitor) -> None:
        await asyncio.gather(*map(self._start, monitors))

    async def stop(self) -> None:
        for task in self._running.values():
            task.cancel()
        await asyncio.gather(*self._running.values(), return_exceptions=True)
        for monitor in self._running:
            monitor.close()

    def report(self, name: str, working: bool, detail: str) -> None:
        self._sink(Event("harness", "monitor", detail, {"name": name, "working": working}))

    async def _start(self, monitor: Monitor) -> None:
        try:
            self.report(monitor.name, True, await monitor.open())
            self._running[monitor] = asyncio.create_task(self._run(monitor))
        except Exception as error:
            self.report(monitor.name, False, _reason(error))
        finally:
            if monitor not in self._running:
                monitor.close()

    async def _run(self, monitor: Monitor) -> None:
        try:
            await monitor.run()
        except Exception as error:
            self.report(monitor.name, False, f"stopped in mid-run: {_reason(error)}")
            words = f"The {monitor.name} monitor stopped: {_reason(error)}."
            self._sink(Event("harness", "gap", words))


def _reason(error: Exception) -> str:
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return str(error) if isinstance(error, UnavailableError) else f"{type(error).__name__}: {error}"
