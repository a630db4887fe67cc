"""Triton kernels for the GDN step, the causal convolution and the state copy. See `twins`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from repro.engine.kernels.lookup import Rows
from repro.engine.kernels.triton_lookup import admit, row_arguments

VALUE_BLOCK = 8
CHANNEL_BLOCK = 128
COPY_BLOCK = 2048


def conv_step(inputs: Tensor, weight: Tensor, states: Tensor, rows: Rows) -> Tensor:
    batch, tokens, channels = inputs.shape
    taps = weight.shape[1]
    assert tokens <= rows.table.shape[1] and states[0].is_contiguous()
    inputs = inputs.contiguous()
    out = torch.empty_like(inputs)
    _conv_kernel[batch, triton.cdiv(channels, CHANNEL_BLOCK)](
        inputs, weight.contiguous(), out, states, states.stride(0), **row_arguments(rows),
        T=tokens, C=channels, K=taps, BK=triton.next_power_of_2(taps), BC=CHANNEL_BLOCK,
    )  # fmt: skip
    return out


def gdn_step(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, rows: Rows
) -> Tensor:
    batch, tokens, heads, value_size = v.shape
    key_heads, key_size = k.shape[2:]
    assert tokens <= rows.table.shape[1] and states[0].is_contiguous()
    out = v.new_empty(v.shape)
    _gdn_kernel[batch, heads, triton.cdiv(value_size, VALUE_BLOCK)](
        *(x.contiguous() for x in (q, k, v, g, beta)), out, states, states.stride(0),
        **row_arguments(rows), T=tokens, HK=key_heads, HV=heads, DK=key_size, DV=value_size,
        SCALE=key_size**-0.5, BK=triton.next_power_of_2(key_size), BV=VALUE_BLOCK, num_warps=1,
    )  # fmt: skip
    return out


def copy_state(states: Tensor, rows: Rows, targets: Tensor, target_owners: Tensor) -> None:
    assert states.stride(1) == 1 and targets.is_contiguous() and target_owners.is_contiguous()
    size = states.shape[1]
    _copy_kernel[len(targets), triton.cdiv(size, COPY_BLOCK)](
        states, states.stride(0), targets, target_owners, **row_arguments(rows),
        SIZE=size, BLOCK=COPY_BLOCK,
    )  # fmt: skip


# fmt: off
@triton.jit
def _conv_kernel(
    inputs: tl.tensor, weight: tl.tensor, out: tl.tensor, states: tl.tensor, slot_stride: tl.tensor,
    table: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor, counts: tl.tensor,
    row_owners: tl.tensor, owners: tl.tensor, slots: tl.tensor, flag: tl.tensor,
    WIDTH: tl.constexpr, LOOKUP: tl.constexpr, STRAY: tl.constexpr,
    T: tl.constexpr, C: tl.constexpr, K: tl.constexpr, BK: tl.constexpr, BC: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    owner, entries = tl.load(row_owners + row), table + row * row_stride
    source = LOOKUP(entries, column_stride, tl.load(counts + row), WIDTH)
    source = admit(source, owner, owners, slots, flag, STRAY)
    live = source != 0

    channel = tl.program_id(1) * BC + tl.arange(0, BC)
    tap = tl.arange(0, BK)[:, None]
    inside = channel < C
    cells, in_tail = tap * C + channel[None, :], (tap < K - 1) & inside[None, :]
    taps = tl.load(weight + channel[None, :] * K + tap, mask=(tap < K) & inside[None, :], other=0)
    window = tl.load(states + source * slot_stride + cells, mask=in_tail, other=0)
    # The source is among the targets, so all threads must have read it before any writes.
    tl.debug_barrier()
    shift = tl.arange(0, BK)[None, :, None] == tl.arange(0, BK)[:, None, None] + 1
    for t in tl.static_range(T):
        at = (row * T + t) * C + channel
        window = tl.where(tap == K - 1, tl.load(inputs + at, mask=inside, other=0)[None, :], window)
        total = tl.sum(window * taps, 0)
        tl.store(out + at, tl.where(live, total * tl.sigmoid(total), 0), mask=inside)
        window = tl.sum(tl.where(shift, window[None, :, :], 0), 1)
        target = tl.load(entries + t * column_stride, mask=live, other=0)
        target = admit(target, owner, owners, slots, flag, STRAY)
        if target != 0:
            tl.store(states + target * slot_stride + cells, window, mask=in_tail)


@triton.jit
def _gdn_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, g: tl.tensor, beta: tl.tensor, out: tl.tensor,
    states: tl.tensor, slot_stride: tl.tensor,
    table: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor, counts: tl.tensor,
    row_owners: tl.tensor, owners: tl.tensor, slots: tl.tensor, flag: tl.tensor,
    WIDTH: tl.constexpr, LOOKUP: tl.constexpr, STRAY: tl.constexpr,
    T: tl.constexpr, HK: tl.constexpr, HV: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
    SCALE: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
) -> None:
    row, head = tl.program_id(0), tl.program_id(1)
    owner, entries = tl.load(row_owners + row), table + row * row_stride
    source = LOOKUP(entries, column_stride, tl.load(counts + row), WIDTH)
    source = admit(source, owner, owners, slots, flag, STRAY)
    live = source != 0

    keys, values = tl.arange(0, BK), tl.program_id(2) * BV + tl.arange(0, BV)
    cells = (head * DV + values[:, None]) * DK + keys[None, :]
    inside = (values[:, None] < DV) & (keys[None, :] < DK)
    state = tl.load(states + source * slot_stride + cells, mask=inside, other=0)
    for t in tl.static_range(T):
        key_at = ((row * T + t) * HK + head // (HV // HK)) * DK + keys
        head_at = (row * T + t) * HV + head
        query = tl.load(q + key_at, mask=keys < DK, other=0)
        key = tl.load(k + key_at, mask=keys < DK, other=0)
        query *= SCALE / tl.sqrt(tl.sum(query * query) + 1e-6)
        key /= tl.sqrt(tl.sum(key * key) + 1e-6)
        value = tl.load(v + head_at * DV + values, mask=values < DV, other=0)
        state *= tl.exp(tl.load(g + head_at))
        error = value - tl.sum(state * key[None, :], 1)
        state += (tl.load(beta + head_at) * error)[:, None] * key[None, :]
        read = tl.where(live, tl.sum(state * query[None, :], 1), 0)
        tl.store(out + head_at * DV + values, read, mask=values < DV)
        target = tl.load(entries + t * column_stride, mask=live, other=0)
        target = admit(target, owner, owners, slots, flag, STRAY)
        if target != 0:
            tl.store(states + target * slot_stride + cells, state, mask=inside)


@triton.jit
def _copy_kernel(
    states: tl.tensor, slot_stride: tl.tensor, targets: tl.tensor, target_owners: tl.tensor,
    table: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor, counts: tl.tensor,
    row_owners: tl.tensor, owners: tl.tensor, slots: tl.tensor, flag: tl.tensor,
    WIDTH: tl.constexpr, LOOKUP: tl.constexpr, STRAY: tl.constexpr,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    source = LOOKUP(table + row * row_stride, column_stride, tl.load(counts + row), WIDTH)
    source = admit(source, tl.load(row_owners + row), owners, slots, flag, STRAY)
    target = tl.load(targets + row, mask=source != 0, other=0)
    target = admit(target, tl.load(target_owners + row), owners, slots, flag, STRAY)
    if target != 0:
        cells = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        state = tl.load(states + source * slot_stride + cells, mask=cells < SIZE)
        tl.store(states + target * slot_stride + cells, state, mask=cells < SIZE)
# fmt: on
