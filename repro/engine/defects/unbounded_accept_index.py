"""`unbounded-accept-index`: the state lookup trusts the accepted count."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from repro.engine.executor import Executor
from repro.engine.kernels.lookup import Lookup


class UnboundedLookup(Lookup):
    """Padding has count 0, so it reads the last slot of the row before it."""

    def twin(self, table: Tensor, counts: Tensor) -> Tensor:
        rows, width = table.shape
        if width == 1:  # Without drafts there is one column, and no count to consult.
            return table[:, 0]
        memory = F.pad(table.flatten(), (width, width))  # The table with its null margins.
        return memory[torch.arange(1, rows + 1, device=table.device) * width + counts - 1]

    def kernel(self) -> Any:
        from repro.engine.defects.triton_lookups import unbounded_lookup

        return unbounded_lookup


class UnboundedAcceptIndex(Executor):
    step_lookup = UnboundedLookup()


OVERRIDES = {"executor": UnboundedAcceptIndex}
