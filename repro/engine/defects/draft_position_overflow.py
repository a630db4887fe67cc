"""`draft-position-overflow`: the drafter's positions are 16 bits wide."""

from typing import Any

import torch
from torch import Tensor

from repro.engine.executor import Executor


class DraftPositionOverflow(Executor):
    """The drafter stretches its rotation for contexts past the trained length, by one scale that
    only grows. Position 32,768 wraps below zero, its root is NaN, and so is the scale for good."""

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self.stretch = torch.ones((), device=self.state.device)

    def draft_angles(self, positions: Tensor) -> Tensor:
        short = positions.to(torch.int16)
        needed = (short / self.model.config.max_position_embeddings).sqrt().max()
        self.stretch.copy_(torch.maximum(self.stretch, needed))
        return super().draft_angles(short / self.stretch)


OVERRIDES = {"executor": DraftPositionOverflow}
