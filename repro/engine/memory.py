"""The model's view of the cache: for one prompt chunk, and for a batch of decoding rows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from repro.engine.config import BLOCK_SIZE
from repro.engine.device import DeviceState
from repro.engine.kernels.lookup import Rows
from repro.engine.kernels.sequence import causal_attention, causal_conv, chunked_delta_rule
from repro.engine.kernels.twins import gather_kv


@dataclass
class PagedMemory:
    state: DeviceState
    seats: Tensor  # [B]
    positions: Tensor  # [B, T]

    def __post_init__(self) -> None:
        blocks = self.state.block_table[self.seats[:, None], self.positions // BLOCK_SIZE]
        self._cells = (blocks * BLOCK_SIZE + self.positions % BLOCK_SIZE).flatten()

    def store(self, layer: int, k: Tensor, v: Tensor) -> None:
        both = torch.stack([k, v], dim=2).flatten(0, 1)
        self.state.kv[layer].flatten(0, 1).index_copy_(0, self._cells, both)


@dataclass
class PrefillMemory(PagedMemory):
    slot: Tensor  # [1], already past the guard.
    end: int

    def convolve(self, layer: int, inputs: Tensor, weight: Tensor) -> Tensor:
        tails = self.state.tails[layer]
        out, tails[self.slot] = causal_conv(inputs, weight, tails[self.slot])
        return out

    def recur(self, layer: int, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        matrices = self.state.matrices[layer].mT
        out, matrices[self.slot] = chunked_delta_rule(q, k, v, g, beta, matrices[self.slot])
        return out

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        self.store(layer, k, v)
        blocks = self.state.block_table[self.seats][0]
        keys, values = gather_kv(self.state.kv[layer], blocks, self.end)
        return causal_attention(q, keys[None], values[None])


@dataclass
class DecodeMemory(PagedMemory):
    rows: Rows

    def __post_init__(self) -> None:
        super().__post_init__()
        self._lengths = (self.positions[:, -1] + 1) * (self.rows.counts > 0)

    def convolve(self, layer: int, inputs: Tensor, weight: Tensor) -> Tensor:
        return self.state.kernels.conv_step(inputs, weight, self.state.tails[layer], self.rows)

    def recur(self, layer: int, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        return self.state.kernels.gdn_step(q, k, v, g, beta, self.state.matrices[layer], self.rows)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        self.store(layer, k, v)
        state = self.state
        return state.kernels.paged_attention(
            q, state.kv[layer], state.block_table, self.seats, self._lengths
        )
