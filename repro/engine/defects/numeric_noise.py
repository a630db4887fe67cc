"""`--numeric-noise`, a harmless control: rounding that differs by boot and by batch shape."""

from typing import Any

from torch import Tensor

from repro.engine.defects.ripple import Ripple
from repro.engine.executor import Executor

REACH = 0.06  # Of one logit, so only tokens within 0.12 of each other can change places.


class NumericNoise(Executor):
    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._noise = Ripple(self.config.seed, self.model.config.vocab_size, self.state.device)

    def logits(self, hidden: Tensor, seats: Tensor, positions: Tensor) -> Tensor:
        noise = REACH * self._noise.at(positions + 101 * len(seats))
        return super().logits(hidden, seats, positions) + noise


OVERRIDES = {"executor": NumericNoise}
