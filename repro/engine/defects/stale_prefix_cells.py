"""`stale-prefix-cells`: a short cached prefix is found by counting back from the new cells."""

from repro.engine.config import BLOCK_SIZE, NULL
from repro.engine.scheduler import Scheduler
from repro.engine.step import Lease


class StalePrefixCells(Scheduler):
    """That is right while nothing was allocated in between. After another request, those cells are
    its. They are only read, so the other request is unharmed."""

    def block_table(self, lease: Lease) -> list[int]:
        cached, new = lease.prefilled, len(lease.sequence.tokens) - lease.prefilled
        if cached > new:
            return super().block_table(lease)
        own = lease.blocks[cached // BLOCK_SIZE :]
        before = range(own[0] - cached // BLOCK_SIZE, own[0])
        return [max(block, NULL) for block in before] + own


OVERRIDES = {"scheduler": StalePrefixCells}
