"""Holds one run's state, and passes all that happens to its folder, its checks and the view."""

import asyncio
import shlex
import signal
import time
import traceback
from collections import Counter
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack
from datetime import datetime
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import uvloop

from repro import __version__
from repro.analysis.check_runner import CheckRunner
from repro.analysis.checks.user import UserCheckHost, finding_event, result_event
from repro.core.events import Abandoned, Event, Gap, Interrupted, Ready, SettingsStated, Unusable
from repro.core.exchange import Exchange
from repro.core.options import NO_ENGINE, Options, SetupError, engine_is_installed
from repro.core.record import SERVER_LOG, Item, RecordError, ReplyInterpreter, RunInfo
from repro.core.trace import Operation
from repro.monitors import settings
from repro.runner import host, plugins
from repro.runner.loop_lag import LoopLagMonitor
from repro.runner.recorder import MAX_LOG_BYTES, Recorder, public, redactor
from repro.runner.tasks import spawn
from repro.servers.dialect import Settings

Listener = Callable[[Item], None]


class CutShortError(RecordError):
    """The disk is full. What was recorded until then can still be judged."""


def new_folder(command: str) -> Path:
    stem = f"runs/{datetime.now():%Y%m%d-%H%M%S}-{command}"
    for attempt in count(1):
        folder = Path(stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError:
            pass  # The recorder meets the same error, and explains it.
        break
    return folder


class Run:
    def __init__(
        self,
        command: str,
        options: Options,
        listener: Listener,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.options, self.listeners, self.clock = options, [listener], clock
        self.interpreter = ReplyInterpreter()
        self.on_exchange: list[Callable[[Exchange], None]] = []
        self.on_log: Callable[[list[str]], None] = lambda _: None
        # A workload's session is ended in place of sending such an operation.
        self.avoids: Callable[[Operation], bool] = lambda _: False
        if command != "watch" and not (options.launch or options.url or engine_is_installed()):
            raise SetupError(f"{NO_ENGINE} Or name another server with --launch or --url.")
        # Files are loaded first, so that a mistake in one leaves no empty folder behind.
        self.workloads, user_checks = plugins.workloads(options), plugins.checks(options)
        self.info = RunInfo(
            version=__version__,
            command=command,
            seed=options.seed,
            started_at=datetime.now().astimezone().isoformat(timespec="seconds"),
            origin=self.clock(),
            options=public(options),
            hardware=host.hardware(),
            remote=options.url is not None and not host.is_local(options.url),
            server=dict.fromkeys(("dialect", *settings.IDENTITY)),
            flags=dict.fromkeys(settings.FLAGS),
        )
        self.folder = Path(options.out) if options.out else new_folder(command)
        self.recorder = Recorder(self.folder, self.info, redactor(options))
        self.loop_lag = LoopLagMonitor(self.add)
        self.checks = CheckRunner(self.info)
        hosts = [partial(UserCheckHost, check) for check in user_checks]
        self._user_checks = CheckRunner(self.info, hosts) if hosts else None
        # The number of findings that were recorded for each check.
        self._user_findings_recorded = Counter[str]()
        self.ready_at = float("inf")  # Budgets count from the first boot's readiness.
        self.interruptions = 0
        self.latest: dict[type[Event], Event] = {}  # The latest event of each type.

    @property
    def must_end(self) -> bool:
        return bool(self.interruptions or self.recorder.error)

    def execute(self, work: Callable[["Run"], Coroutine[Any, Any, None]]) -> None:
        """Runs the work. Signals are ignored afterwards, as the report must still be written."""
        try:
            uvloop.run(work(self))
        except Exception as error:
            # Python would exit 1, which here means that the server has a fault.
            traceback.print_exc()
            self.emit(Unusable(f"repro itself failed, with {type(error).__name__}: {error}"))
        finally:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, signal.SIG_IGN)
            if self.recorder.error:
                self.emit(Abandoned(f"the run could not be recorded. {self.recorder.error}"))
            self.recorder.close()
        if self.recorder.error:
            raise CutShortError(
                f"{self.recorder.error} The run was ended. Make room, or give --out a folder "
                f"elsewhere; `repro report {shlex.quote(str(self.folder))}` reads what it has."
            )

    def add(self, item: Item) -> None:
        self.record(item)

    def record(self, item: Item) -> Item:
        """Returns the item as the checks see it, and as a reader of the record will."""
        self.loop_lag.notice_stall(item.t)
        item = self.interpreter(self.recorder.add(item))
        if exchange := self.checks.feed(item):
            for observe in self.on_exchange:
                observe(exchange)
        if isinstance(item, Event):
            self.latest[type(item)] = item
            if isinstance(item, SettingsStated):
                self.learn(item.settings)
            elif isinstance(item, Ready):
                self.ready_at = min(self.ready_at, item.t)
        for listener in self.listeners:
            listener(item)
        if self._user_checks:
            self._user_checks.feed(item)
            self._record_user_findings(self._user_checks)
        return item

    def record_user_check_results(self) -> None:
        if self._user_checks:
            results = self._user_checks.results()
            self._record_user_findings(self._user_checks)
            for result in results:
                self.add(result_event(result))

    def _record_user_findings(self, own: CheckRunner) -> None:
        for check in own.checks:
            while (done := self._user_findings_recorded[check.name]) < len(check.findings):
                self._user_findings_recorded[check.name] += 1
                self.add(finding_event(check.findings[done]))

    def log(self, lines: list[str]) -> None:
        self.on_log(lines)
        if not self.recorder.log_is_full:
            self.recorder.log(lines)
            if self.recorder.log_is_full:
                words = f"{SERVER_LOG} ends at {MAX_LOG_BYTES >> 20:,} MiB. The rest is only read."
                self.emit(Gap(words))

    def emit(self, event: Event) -> None:
        """Stamps one of the harness's own events with the time, and adds it."""
        event.t = self.clock()
        self.add(event)

    def learn(self, found: Settings) -> None:
        for name, value in found.items():
            (self.info.flags if name in self.info.flags else self.info.server)[name] = value
        self.save()

    def save(self) -> None:
        self.recorder.describe(self.info)

    def catch_signals(self) -> None:
        """The first signal ends the run in good order, and a second kills the server at once."""

        def interrupt(number: signal.Signals) -> None:
            self.interruptions += 1
            self.emit(Interrupted(f"Interrupted by {number.name}.", signal=number.name))

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            # Under `nohup`, SIGHUP is ignored, and it must stay so.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                asyncio.get_running_loop().add_signal_handler(number, interrupt, number)

    async def wait(self, seconds: float, until: Callable[[], object] = lambda: False) -> bool:
        """Whether `until` came true. An interruption ends the wait."""
        deadline = self.clock() + seconds
        while not until() and not self.must_end and self.clock() < deadline:
            await asyncio.sleep(0.02)
        return bool(until())

    def start_background_tasks(self, stack: AsyncExitStack) -> None:
        spawn(stack, self.loop_lag.beat())
        spawn(stack, self._sync_every_second())

    async def _sync_every_second(self) -> None:
        while True:
            await asyncio.sleep(1)
            await asyncio.to_thread(self.recorder.sync)
