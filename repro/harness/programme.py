"""What a soak asks of whatever supplies its traffic: the mix, or a replay."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from analysis.weighing.inquiry import Urgency
from repro.harness.alarm import Alarm
from repro.harness.controls import Controls
from repro.harness.fitting import Fitting
from repro.harness.observers import Observers
from repro.harness.run import Run
from repro.harness.traffic import Traffic

CLOSING_SECONDS = 15.0  # Past the budget, to settle what is still suspect.


class Programme(ABC):
    def __init__(self, run: Run, traffic: Traffic, fitting: Fitting, alarm: Alarm) -> None:
        self._run, self._traffic, self._fitting, self._alarm = run, traffic, fitting, alarm
        self._options, self._controls = run.options, Controls(run, traffic)
        self.halted = self.finished = False
        self.last_useful_boot = 0  # In which it got past the preflight.

    @property
    @abstractmethod
    def spent(self) -> bool: ...

    @abstractmethod
    async def play(self, observers: Observers) -> None:
        """Until the budget is spent or it is halted. Called again, it goes on from there."""

    @abstractmethod
    async def close(self) -> None:
        """The budget is spent."""

    def goes_on(self) -> bool:
        return not (self.halted or self._alarm.rings() or self.spent)

    async def follow_up(self, go_on: Callable[[], bool], seconds: float) -> None:
        """After a finding: its aftermath, and other suspects, which may name the fault better."""
        await self._controls.serve(go_on, left=seconds / 4, least=Urgency.SUSPECT)
