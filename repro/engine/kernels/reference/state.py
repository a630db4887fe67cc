"""The decode and verify steps of the recurrences and the convolution, and the state copy.

A row reads the state at its accepted count and writes the state after token t to its column t.
All fail closed: a row with an invalid count or a null source gives zeros and changes no state.
"""

from dataclasses import replace

import torch
from torch import Tensor

from repro.engine.config import NULL
from repro.engine.kernels.lookup import Rows
from repro.engine.kernels.mixers import causal_conv, unit_heads


def write(states: Tensor, slots: Tensor, values: Tensor) -> None:
    """states[slots] = values, but for the null slot, which is never written."""
    if NULL in slots.tolist():
        slots, values = slots[slots != NULL], values[slots != NULL]
    states.index_copy_(0, slots, values)


def zero_closed(out: Tensor, sources: Tensor) -> Tensor:
    if NULL in sources.tolist():
        out[sources == NULL] = 0
    return out


def conv_step(inputs: Tensor, weight: Tensor, states: Tensor, rows: Rows) -> Tensor:
    """inputs [B, T, C], weight [C, K], states [slots, K-1, C] -> [B, T, C]."""
    sources, x = rows.sources, inputs.float()
    tail = states.index_select(0, sources)
    out, last = causal_conv(x, weight, tail)
    if x.shape[1] > 1:  # Each token's tail is kept, since its draft may be the last one accepted.
        last = torch.cat([tail, x], dim=1)[:, 1:].unfold(1, tail.shape[1], 1).mT.flatten(0, 1)
    write(states, rows.targets[:, : x.shape[1]].flatten(), last)
    return zero_closed(out, sources).to(inputs.dtype)


def gdn_step(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, rows: Rows
) -> Tensor:
    """q, k [B, T, Hk, dk], v [B, T, Hv, dv], g, beta [B, T, Hv], states [slots, Hv, dv, dk]."""
    return kda_step(q, k, v, g[..., None], beta, states, rows)


def kda_step(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, rows: Rows
) -> Tensor:
    """As `gdn_step`, with a decay for each key channel: g [B, T, Hv, dk]."""
    q, k = unit_heads(q.float(), k.float(), v.shape[2])
    return _recur(q, k, v.float(), g, beta, states, rows, corrects=True).to(v.dtype)


def mamba2_step(
    c: Tensor, b: Tensor, x: Tensor, g: Tensor, dt: Tensor, skip: Tensor, states: Tensor, rows: Rows
) -> Tensor:
    """As `gdn_step` with c, b, x and dt for q, k, v and beta, but no norm and no correction.

    `skip` [Hv] passes x through. Mamba2 alone reads a count of 0 as 1.
    """
    rows = replace(rows, counts=rows.counts + (rows.counts == 0))
    c, b = (part.float().repeat_interleave(x.shape[2] // c.shape[2], 2) for part in (c, b))
    out = _recur(c, b, x.float(), g[..., None], dt, states, rows, corrects=False)
    return zero_closed(out + skip[:, None] * x, rows.sources).to(x.dtype)


def _recur(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    states: Tensor,
    rows: Rows,
    corrects: bool,
) -> Tensor:
    sources = rows.sources
    state, reads = states.index_select(0, sources), []
    inputs = [x[..., None, :].unbind(1) for x in (q, k, v, g.exp(), beta[..., None])]
    for t, (query, key, value, decay, strength) in enumerate(zip(*inputs, strict=True)):
        state *= decay
        delta = strength * (value - key @ state.mT if corrects else value)
        state.addcmul_(delta.mT, key)
        reads.append(query @ state.mT)
        write(states, rows.targets[:, t], state)
    return zero_closed(torch.stack(reads, dim=1)[..., 0, :], sources)


def copy_state(states: Tensor, rows: Rows, targets: Tensor, target_owners: Tensor) -> None:
    """In states [slots, size], copy each row's state at its count to its slot in targets [B]."""
    sources = rows.sources
    targets = rows.guard.admit(targets.masked_fill(sources == NULL, NULL), target_owners)
    kept = targets != NULL
    states.index_copy_(0, targets[kept], states.index_select(0, sources[kept]))
