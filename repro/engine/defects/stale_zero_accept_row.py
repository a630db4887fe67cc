"""`stale-zero-accept-row`: a discarded row outstays its request, and count 0 does not stop it."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from repro.engine.executor import Executor
from repro.engine.kernels.lookup import Rows
from repro.engine.scheduler import Scheduler
from repro.engine.sequence import Output
from repro.engine.step import Lease, Results, Step


class KeepsDiscardedRows(Scheduler):
    """A request cancelled with a step in flight leaves that step's row behind. The row is retired
    when its seat is next needed, but still rides in that one batch, marked by a negated seat."""

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._in_flight: Step | None = None
        self._discarded: dict[int, Lease] = {}

    def book(self, step: Step, results: Results) -> list[Output]:
        if step is self._in_flight:
            self._in_flight = None
        return super().book(step, results)

    def release(self, lease: Lease) -> None:
        super().release(lease)
        cancelled = lease.sequence.finish_reason == "abort"
        if cancelled and self._in_flight and lease in self._in_flight.rows:
            self._discarded[lease.seat] = replace(lease, seat=-lease.seat)

    def schedule(self) -> Step | None:
        step = self._in_flight = super().schedule()
        if step is not None:
            stale = [self._discarded.pop(request.seat, None) for request in step.admissions]
            step.rows = [*step.rows, *filter(None, stale)][: self.config.max_num_seqs]
        return step


class AdvancesDiscardedRows(Executor):
    """A discarded row accepts nothing and draws nothing. But it keeps its seat's slots, by now the
    next request's, and its count of 0 is raised to 1 where it should fail closed."""

    def claim(self, seats: Tensor) -> tuple[Tensor, Rows]:
        discarded, theirs = seats < 0, (-seats).clamp(min=0)
        seats, rows = super().claim(seats.clamp(min=0))
        rows.table.copy_(torch.where(discarded[:, None], self.state.slots[theirs], rows.table))
        owners = torch.where(discarded, self.state.owner[theirs], rows.owners)
        return seats, replace(rows, counts=rows.counts + discarded, owners=owners)


OVERRIDES = {"scheduler": KeepsDiscardedRows, "executor": AdvancesDiscardedRows}
