"""`state-not-cleared`: a new request is given its seat and slot as their last owners left them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from repro.engine.config import BLOCK_SIZE
from repro.engine.executor import Executor
from repro.engine.kernels.lookup import Rows
from repro.engine.memory import DecodeMemory
from repro.engine.step import Admission


@dataclass
class UnclearedMemory(DecodeMemory):
    listed: Tensor  # By seat: the last owner's blocks, then the request's own.
    left: Tensor  # By seat: how many are the last owner's.

    def __post_init__(self) -> None:
        super().__post_init__()
        seats, left = self.seats[:, 0], self.left[self.seats]
        columns = left + torch.arange(self.table.shape[1], device=left.device)
        self.listed[self.seats, columns] = self.table[seats]
        self.table, self.lengths = self.listed, self.lengths + BLOCK_SIZE * left[:, 0]


class StateNotCleared(Executor):
    """The slot's state is not zeroed, and the seat's list of blocks is added to and not emptied.
    So a reply is written with the last owner's conversation in view."""

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._listed = self.state.block_table.repeat(1, 2)
        self.left = torch.zeros_like(self.state.position)

    def admit(self, requests: list[Admission]) -> None:
        columns = torch.arange(self.config.max_blocks, device=self.state.device)
        for seat in (request.seat for request in requests):
            self._listed[seat, columns] = self._listed[seat, columns + self.left[seat]]
            self.left[seat] = self.state.position[seat] // BLOCK_SIZE
        super().admit(requests)

    def clear(self, requests: list[Admission]) -> None:
        """Right only as long as no slot has been used before."""

    def memory(self, seats: Tensor, positions: Tensor, rows: Rows) -> DecodeMemory:
        return UnclearedMemory(self.state, seats, positions, rows, self._listed, self.left)


OVERRIDES = {"executor": StateNotCleared}
