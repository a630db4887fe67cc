"""Causal attention over the paged cache [blocks, 16, 2, G, d], which already holds the new keys."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from repro.engine.config import BLOCK_SIZE
from repro.engine.kernels.packed import Packed
from repro.engine.kernels.sequence import causal_attention

GROUP_TOKENS = 4096  # Gathered at once, so that they stay in a core's cache.
GROUP_PADDING = 512  # Tokens of padding that cost about as much as one more group.


def attention_prefill(q: Tensor, cache: Tensor, block_table: Tensor, packed: Packed) -> Tensor:
    """q [1, tokens, H, d]."""
    reads = []
    for piece in packed.pieces:
        end = piece.position + piece.length
        keys, values = _gather(cache, block_table[piece.seat, None], end)
        queries = q[:, piece.start : piece.start + piece.length].float()
        reads.append(causal_attention(queries, keys, values))
    return torch.cat(reads, dim=1).to(q.dtype)


def attention_step(
    q: Tensor, cache: Tensor, block_table: Tensor, seats: Tensor, lengths: Tensor
) -> Tensor:
    """q [B, T, H, d] holds the last T of each row's `lengths` positions; length 0 gives zeros."""
    batch, new, heads, size = q.shape
    groups = cache.shape[3]
    # The heads that share a KV head become extra query positions: [B, G, T * share, d].
    folded = q.float().reshape(batch, new, groups, -1, size).transpose(1, 2).flatten(2, 3)
    back = torch.arange(new, 0, -1, device=q.device).repeat_interleave(heads // groups)
    last_seen = (lengths[:, None] - back)[:, None, :, None]
    out = torch.zeros_like(folded)
    for members, longest in _similar_lengths(lengths.tolist()):
        rows = torch.tensor(members, device=q.device)
        blocks = block_table[:, : -(-longest // BLOCK_SIZE)].index_select(0, seats[rows])
        keys, values = (x.transpose(1, 2) for x in _gather(cache, blocks, longest))
        seen = torch.arange(longest, device=q.device) <= last_seen[rows]
        out[rows] = F.scaled_dot_product_attention(folded[rows], keys, values, seen)
    return out.view(batch, groups, new, -1, size).transpose(1, 2).flatten(2, 3).to(q.dtype)


def _gather(cache: Tensor, blocks: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """The first `length` keys and values of each row of `blocks`, both [B, length, G, d]."""
    both = cache.index_select(0, blocks[:, : -(-length // BLOCK_SIZE)].flatten()).float()
    both = both.view(len(blocks), -1, *cache.shape[2:])[:, :length]
    return both[:, :, 0], both[:, :, 1]


def _similar_lengths(lengths: list[int]) -> Iterator[tuple[list[int], int]]:
    """Groups of rows, each with its longest length. Padding all rows to one would cost far more."""
    members: list[int] = []
    longest = padding = 0
    for row in sorted(filter(lengths.__getitem__, range(len(lengths))), key=lambda r: -lengths[r]):
        padding += longest - lengths[row]
        if members and (padding > GROUP_PADDING or len(members) * longest > GROUP_TOKENS):
            yield members, longest
            members = []
        if not members:
            longest, padding = lengths[row], 0
        members.append(row)
    if members:
        yield members, longest
