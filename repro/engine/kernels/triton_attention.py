"""Paged attention for a decode step, reading lengths on the device. See `twins`."""

import triton
import triton.language as tl
from torch import Tensor

from repro.engine.config import BLOCK_SIZE

SPLITS = 16  # Programs that share one row's context, so that a long row does not set the pace.
TILE = 64


def paged_attention(
    q: Tensor, cache: Tensor, block_table: Tensor, seats: Tensor, lengths: Tensor
) -> Tensor:
    batch, new, heads, size = q.shape
    groups = cache.shape[3]
    assert cache.is_contiguous() and block_table.stride(1) == 1
    parts, masses = q.new_empty(SPLITS, *q.shape), q.new_empty(SPLITS, batch, new, heads, 1)
    _attention_kernel[batch, groups, SPLITS](
        q.contiguous(), cache, block_table, block_table.stride(0), seats, lengths, parts, masses,
        T=new, H=heads, G=groups, D=size, SCALE=size**-0.5, PAGE=BLOCK_SIZE, TILE=TILE,
        BQ=max(16, triton.next_power_of_2(new * heads // groups)),
    )  # fmt: skip
    return (parts * masses.softmax(0)).sum(0)


# fmt: off
@triton.jit
def _attention_kernel(
    q: tl.tensor, cache: tl.tensor, block_table: tl.tensor, table_stride: tl.tensor,
    seats: tl.tensor, lengths: tl.tensor, parts: tl.tensor, masses: tl.tensor,
    T: tl.constexpr, H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, SCALE: tl.constexpr,
    PAGE: tl.constexpr, TILE: tl.constexpr, BQ: tl.constexpr,
) -> None:
    row, group, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    length, blocks = tl.load(lengths + row), block_table + tl.load(seats + row) * table_stride
    lanes, dims = tl.arange(0, BQ), tl.arange(0, D)[None, :]
    token = lanes // (H // G)
    at = (row * T + token) * H + group * (H // G) + lanes % (H // G)
    query = tl.load(q + at[:, None] * D + dims, mask=token[:, None] < T, other=0) * SCALE

    # Finite, so that a split with nothing to see weighs nothing and yields no NaN.
    peak, mass = tl.full([BQ], -1e30, tl.float32), tl.zeros([BQ], tl.float32)
    total = tl.zeros([BQ, D], tl.float32)
    start = split * TILE
    while start < length:
        position = start + tl.arange(0, TILE)
        present = position < length
        cell = tl.load(blocks + position // PAGE, mask=present, other=0) * PAGE + position % PAGE
        keys_at = cache + ((cell * 2 * G + group) * D)[:, None] + dims
        keys = tl.load(keys_at, mask=present[:, None], other=0)
        values = tl.load(keys_at + G * D, mask=present[:, None], other=0)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
        scores = tl.where(position[None, :] <= (length - T + token)[:, None], scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        mass = mass * fade + tl.sum(weights, 1)
        total = total * fade[:, None] + tl.dot(weights, values, input_precision="ieee")
        peak = higher
        start += tl.num_programs(2) * TILE

    at += split * tl.num_programs(0) * T * H
    mass = tl.maximum(mass, 1e-30)
    tl.store(parts + at[:, None] * D + dims, total / mass[:, None], mask=token[:, None] < T)
    tl.store(masses + at, peak + tl.log(mass), mask=token < T)
# fmt: on
