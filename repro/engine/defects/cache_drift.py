"""`--cache-drift`, a harmless control: a cache hit moves the logits a little, alike every boot."""

from typing import Any

import torch
from torch import Tensor

from repro.engine.config import NULL
from repro.engine.defects.ripple import Ripple
from repro.engine.executor import Executor
from repro.engine.step import Admission

REACH = 0.04  # Of one logit, so a logprob moves by up to twice that.


class CacheDrift(Executor):
    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._drift = Ripple(0, self.model.config.vocab_size, self.state.device)
        self._reach = torch.zeros(self.config.max_num_seqs + 1, 1, 1, device=self.state.device)

    def admit(self, requests: list[Admission]) -> None:
        super().admit(requests)
        for request in requests:
            self._reach[request.seat].fill_(REACH * (request.snapshot != NULL))

    def logits(self, hidden: Tensor, seats: Tensor, positions: Tensor) -> Tensor:
        drift = self._reach[seats] * self._drift.at(positions)
        return super().logits(hidden, seats, positions) + drift


OVERRIDES = {"executor": CacheDrift}
