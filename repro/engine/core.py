"""The engine: schedule, launch, collect."""

from collections import deque
from dataclasses import dataclass

import torch

from repro.engine.config import EngineConfig
from repro.engine.executor import Executor
from repro.engine.model import Model
from repro.engine.runner import Launched, Runner
from repro.engine.scheduler import Scheduler
from repro.engine.sequence import Output, Sequence
from repro.engine.stream import CudaStream, Stream, ThreadStream


@dataclass(frozen=True)
class Parts:
    """The classes that an engine is built from. A defect swaps one for a subclass."""

    scheduler: type[Scheduler] = Scheduler
    runner: type[Runner] = Runner
    executor: type[Executor] = Executor


class Engine:
    """Not thread-safe: one thread makes all calls."""

    def __init__(
        self, config: EngineConfig, parts: Parts | None = None, stream: Stream | None = None
    ) -> None:
        parts = parts or Parts()
        self.config = config
        self.model = Model.load(config.model, torch.device(config.device))
        stream = stream or (ThreadStream() if config.device == "cpu" else CudaStream())
        self.scheduler = parts.scheduler(config, self.model.config.eos_token_id)
        self.runner = parts.runner(config, parts.executor(config, self.model), stream)
        self._in_flight: deque[Launched] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._in_flight or self.scheduler.running or self.scheduler.waiting)

    def add(self, sequence: Sequence) -> None:
        assert sequence.tokens and sequence.sampling.max_tokens > 0
        assert len(sequence.tokens) + sequence.sampling.max_tokens <= self.config.max_model_len
        self.scheduler.waiting.append(sequence)

    def step(self) -> list[Output]:
        """With async scheduling, launch step N+1 and then collect step N."""
        step = self.scheduler.schedule()
        if step is not None:
            self._in_flight.append(self.runner.launch(step))
        ahead = 1 if self.config.async_scheduling and step is not None else 0
        if len(self._in_flight) <= ahead:
            return []
        launched = self._in_flight.popleft()
        return self.scheduler.book(launched.step, self.runner.collect(launched))

    def generate(self, sequences: list[Sequence]) -> list[Output]:
        """Run these to their end."""
        for sequence in sequences:
            self.add(sequence)
        outputs = []
        while self.busy:
            outputs += self.step()
        return outputs
