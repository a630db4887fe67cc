"""The decode kernels in plain fp32 PyTorch: the reference, and what a CPU runs.

A row reads the state at its accepted count and writes the state after token t to its column t.
All fail closed: a row with an invalid count or a null source gives zeros and changes no state.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from repro.engine.config import BLOCK_SIZE, NULL
from repro.engine.kernels.lookup import Rows
from repro.engine.kernels.sequence import causal_conv, unit_heads


def _commit(states: Tensor, rows: Rows, sources: Tensor, after: Tensor, out: Tensor) -> Tensor:
    """Store `after` [B, T, ...] for the rows that had a source, and zero the others' output."""
    closed = sources == NULL
    targets = rows.table[:, : after.shape[1]].masked_fill(closed[:, None], NULL)
    targets = rows.guard.admit(targets, rows.owners[:, None])
    kept = targets != NULL
    states[targets[kept]] = after[kept]
    return out.masked_fill(closed.view(-1, *[1] * (out.ndim - 1)), 0)


def conv_step(inputs: Tensor, weight: Tensor, states: Tensor, rows: Rows) -> Tensor:
    """inputs [B, T, C], weight [C, K], states [slots, K-1, C] -> [B, T, C]."""
    sources = rows.sources()
    tail = states[sources]
    after = torch.cat([tail, inputs], dim=1)[:, 1:].unfold(1, tail.shape[1], 1).mT
    return _commit(states, rows, sources, after, causal_conv(inputs, weight, tail)[0])


def gdn_step(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, rows: Rows
) -> Tensor:
    """q, k [B, T, Hk, dk], v [B, T, Hv, dv], g, beta [B, T, Hv], states [slots, Hv, dv, dk]."""
    sources = rows.sources()
    state = states[sources]
    q, k = unit_heads(q, k, v.shape[2])
    inputs = (k[..., None, :], v[..., None], g.exp()[..., None, None], beta[..., None, None])
    history = []
    for key, value, decay, strength in zip(*(x.unbind(1) for x in inputs), strict=True):
        state = state * decay
        error = value - (state * key).sum(-1, keepdim=True)
        state = torch.addcmul(state, strength * error, key)
        history.append(state)
    after = torch.stack(history, dim=1)
    return _commit(states, rows, sources, after, (after * q[..., None, :]).sum(-1))


def copy_state(states: Tensor, rows: Rows, targets: Tensor, target_owners: Tensor) -> None:
    """In states [slots, size], copy each row's state at its count to its slot in targets [B]."""
    sources = rows.sources()
    targets = rows.guard.admit(targets.masked_fill(sources == NULL, NULL), target_owners)
    kept = targets != NULL
    states[targets[kept]] = states[sources[kept]]


def gather_kv(cache: Tensor, blocks: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """From cache [blocks, 16, 2, G, d], the first `length` keys and values, each [S, G, d]."""
    both = cache.index_select(0, blocks[: -(-length // BLOCK_SIZE)]).flatten(0, 1)[:length]
    return both[:, 0], both[:, 1]


def paged_attention(
    q: Tensor, cache: Tensor, block_table: Tensor, seats: Tensor, lengths: Tensor
) -> Tensor:
    """q [B, T, H, d] holds the last T of each row's `lengths` positions; length 0 gives zeros."""
    batch, new, heads, size = q.shape
    groups = cache.shape[3]
    # The heads that share a KV head become extra query positions: [B, G, T * share, d].
    folded = q.reshape(batch, new, groups, -1, size).transpose(1, 2).flatten(2, 3) * size**-0.5
    future = torch.full((new, new), -torch.inf, device=q.device).triu(1)
    future = future.repeat_interleave(heads // groups, 0)
    out = torch.zeros_like(folded)
    # Row by row: padding all rows to the longest costs far more than this loop.
    for row, (seat, length) in enumerate(zip(seats.tolist(), lengths.tolist(), strict=True)):
        if length:
            keys, values = gather_kv(cache, block_table[seat], length)
            scores = torch.bmm(folded[row], keys.permute(1, 2, 0))
            scores[..., -new:].add_(future)
            torch.bmm(F.softmax(scores, -1), values.transpose(0, 1), out=out[row])
    return out.view(batch, groups, new, -1, size).transpose(1, 2).flatten(2, 3)
