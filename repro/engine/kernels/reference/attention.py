"""Causal attention over the paged cache [blocks, 16, 2, G, d], which already holds the new keys."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from repro.engine.config import BLOCK_SIZE
from repro.engine.kernels.mixers import causal_attention
from repro.engine.kernels.packed import Packed

GROUP_TOKENS = 4096  # At most this many are gathered at once, so that they stay in a core's cache.
GROUP_PADDING = 512  # This much padding costs about as much as one more group.


def attention_prefill(q: Tensor, cache: Tensor, block_table: Tensor, packed: Packed) -> Tensor:
    """q [1, tokens, H, d]."""
    reads = []
    for piece in packed.pieces:
        end = piece.position + piece.length
        keys, values = _gather(cache, block_table[piece.request_index, None], end)
        queries = q[:, piece.start : piece.start + piece.length].float()
        reads.append(causal_attention(queries, keys, values))
    return torch.cat(reads, dim=1).to(q.dtype)


def attention_step(
    q: Tensor, cache: Tensor, block_table: Tensor, request_indices: Tensor, lengths: Tensor
) -> Tensor:
    """q [B, T, H, d] holds the last T of each row's `lengths` positions; length 0 gives zeros."""
    batch, new, heads, size = q.shape
    groups = cache.shape[3]
    # The heads that share a KV head become extra query positions: [B, G, T * share, d].
    folded = q.float().reshape(batch, new, groups, -1, size).transpose(1, 2).flatten(2, 3)
    back = torch.arange(new, 0, -1, device=q.device).repeat_interleave(heads // groups)
    lengths, order = lengths.sort(descending=True)
    last_seen, sizes = (lengths[:, None] - back)[:, None, :, None], lengths.tolist()
    blocks = block_table[:, : -(-sizes[0] // BLOCK_SIZE)].index_select(0, request_indices[order])
    folded, places = folded.index_select(0, order), torch.arange(sizes[0], device=q.device)
    out = torch.zeros_like(folded)
    for rows, longest in _similar_lengths(sizes):
        keys, values = (x.transpose(1, 2) for x in _gather(cache, blocks[rows], longest))
        seen = places[:longest] <= last_seen[rows]
        read = F.scaled_dot_product_attention(folded[rows], keys, values, seen)
        out.index_copy_(0, order[rows], read)
    return out.view(batch, groups, new, -1, size).transpose(1, 2).flatten(2, 3).to(q.dtype)


def _gather(cache: Tensor, blocks: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """The first `length` keys and values of each row of `blocks`, both [B, length, G, d]."""
    both = cache.index_select(0, blocks[:, : -(-length // BLOCK_SIZE)].flatten()).float()
    both = both.view(len(blocks), -1, *cache.shape[2:])[:, :length]
    return both[:, :, 0], both[:, :, 1]


def _similar_lengths(falling: list[int]) -> Iterator[tuple[slice, int]]:
    """Groups rows of similar length. Padding all rows to the longest would cost far more."""
    first = padding = 0
    for row, length in enumerate([*filter(None, falling), 0]):
        padding += falling[first] - length
        full = padding > GROUP_PADDING or (row - first) * falling[first] > GROUP_TOKENS
        if row > first and (full or not length):
            yield slice(first, row), falling[first]
            first, padding = row, 0
