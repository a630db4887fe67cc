"""The host's side of a step: fill a buffer, enqueue the work, and later read the results."""

import time
from dataclasses import dataclass
from functools import partial
from itertools import cycle

import torch

from repro.engine.config import NULL, EngineConfig
from repro.engine.executor import Executor, StepTensors
from repro.engine.kernels.lookup import Guard
from repro.engine.sampler import Features
from repro.engine.sequence import Token
from repro.engine.step import Step
from repro.engine.stream import Event, Stream

STALL_PERIOD = 1.5  # Seconds between the stalls of `stall_ms`.


def _next_period() -> float:
    """On the machine's clock and not the engine's, so each boot meets the stalls elsewhere."""
    return (time.monotonic() // STALL_PERIOD + 1) * STALL_PERIOD


class HostBuffer(StepTensors):
    """Pinned memory that the device reads and writes when it gets there, not when it is asked."""

    def __init__(self, config: EngineConfig) -> None:
        pinned = config.device != "cpu"
        super().__init__(config, "cpu", pinned)
        self.guard_flag = torch.zeros(3, dtype=torch.int64, pin_memory=pinned)
        self.wait_until_free: Event = lambda: None

    def fill(self, step: Step) -> None:
        padding = [NULL] * (len(self.seats) - len(step.rows))
        self.seats.numpy()[:] = [lease.seat for lease in step.rows] + padding
        self.targets.numpy()[:] = [lease.target for lease in step.rows] + padding


@dataclass(frozen=True)
class Launched:
    step: Step
    buffer: HostBuffer
    wait_for_results: Event


class Runner:
    def __init__(self, config: EngineConfig, executor: Executor, stream: Stream) -> None:
        self.config, self.executor, self.stream = config, executor, stream
        self._buffers = cycle([HostBuffer(config), HostBuffer(config)])
        self._next_stall = _next_period() + STALL_PERIOD  # None while the server warms up.

    def prepare_inputs(self, buffer: HostBuffer, step: Step) -> None:
        # Wait first. We have had the results of the step that last used this buffer, but its
        # post-processing runs on after them and has yet to read the snapshot targets.
        buffer.wait_until_free()
        buffer.fill(step)

    def launch(self, step: Step) -> Launched:
        buffer, stream, executor = next(self._buffers), self.stream, self.executor
        self.prepare_inputs(buffer, step)
        features = Features.of([lease.sequence.sampling for lease in step.rows])
        size = self._padded(len(step.rows))
        stream.enqueue(partial(executor.prefill, step))
        if size:
            stream.copy(executor.io.seats, buffer.seats)
            stream.enqueue(partial(executor.verify, size, features))
        if self.config.speculative_tokens:
            # Results go first, so that the host works while the draft head does.
            results = self._read_back(buffer, features)
            self._post_process(buffer, size)
        else:
            self._post_process(buffer, size)
            results = self._read_back(buffer, features)
        buffer.wait_until_free = stream.record()
        return Launched(step, buffer, results)

    def collect(self, launched: Launched) -> list[list[Token]]:
        """Each row's new tokens. For bookkeeping only: the next step has its own on the device."""
        launched.wait_for_results()
        buffer, rows = launched.buffer, launched.step.rows
        Guard.raise_if_tripped(buffer.guard_flag)
        counts, tokens = buffer.counts.tolist(), buffer.tokens[: len(rows)].tolist()
        results = []
        for row, lease in enumerate(rows):
            drawn, top = tokens[row][: counts[row]], lease.sequence.sampling.logprobs
            if top is None:
                results.append([Token(token) for token in drawn])
                continue
            logprobs, others = buffer.logprobs[row].tolist(), buffer.top_tokens[row].tolist()
            results.append(
                [
                    Token(token, values[0], tuple(zip(ids[:top], values[1:], strict=False)))
                    for token, values, ids in zip(drawn, logprobs, others, strict=False)
                ]
            )
        return results

    def _padded(self, rows: int) -> int:
        """Batches come in a few sizes, as they must for CUDA graphs: 1, 2, 4, then eights."""
        size = rows if rows <= 2 else 4 if rows <= 4 else -(-rows // 8) * 8
        return min(size, self.config.max_num_seqs)

    def _read_back(self, buffer: HostBuffer, features: Features) -> Event:
        io, copy = self.executor.io, self.stream.copy
        copy(buffer.guard_flag, self.executor.state.guard.flag)
        copy(buffer.tokens, io.tokens)
        copy(buffer.counts, io.counts)
        if features.logprobs:
            copy(buffer.logprobs, io.logprobs)
            copy(buffer.top_tokens, io.top_tokens)
        return self.stream.record()

    def _post_process(self, buffer: HostBuffer, size: int) -> None:
        if not size:
            return
        # The stall widens any race with the host, as another process's time slice would.
        if self.config.stall_ms and time.monotonic() >= self._next_stall:
            self._next_stall = _next_period()
            self.stream.stall(self.config.stall_ms / 1000)
        self.stream.copy(self.executor.io.targets, buffer.targets)
        self.stream.enqueue(partial(self.executor.finish, size))
