"""`unbounded-accept-index`: the state lookup trusts the accepted count."""

from dataclasses import replace

from torch import Tensor

from repro.engine.defects.unbounded_lookup import UnboundedLookup
from repro.engine.executor import Executor
from repro.engine.kernels.lookup import Rows


class UnboundedAcceptIndex(Executor):
    """Padding has count 0, so it reads the last slot of the row before it."""

    def claim(self, seats: Tensor) -> tuple[Tensor, Rows]:
        seats, rows = super().claim(seats)
        if self.config.speculative_tokens:  # Else there is one column, and no index to compute.
            rows = replace(rows, lookup=UnboundedLookup())
        return seats, rows


OVERRIDES = {"executor": UnboundedAcceptIndex}
