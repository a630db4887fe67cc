"""`blocks-lost-on-cancel`: only a request that ran to its end gives its blocks back."""

from repro.engine.scheduler import Scheduler
from repro.engine.step import Lease


class BlocksLostOnCancel(Scheduler):
    """Each cancel shrinks the pool, until a prompt no longer fits and waits for ever."""

    def release_blocks(self, lease: Lease) -> None:
        if lease.sequence.finish_reason != "abort":
            super().release_blocks(lease)


OVERRIDES = {"scheduler": BlocksLostOnCancel}
