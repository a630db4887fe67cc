"""The GDN step under a replay window. `replay_one` handles steps of a single token.

The state is never rebuilt, except to flush it. A step needs only its products with the new keys
and queries, and those are linear in the matrix and in the window's deltas. So a program reads its
head's matrix once, through the tensor cores, and does the recurrence on the small result.
"""

import triton
import triton.language as tl
from torch import Tensor

from repro.engine.kernels.gpu import replay_one
from repro.engine.kernels.gpu.fold import fold
from repro.engine.kernels.gpu.launch import block, by_token, precision, row_arguments
from repro.engine.kernels.gpu.lookup import peek, source_of, targets_of
from repro.engine.kernels.lookup import Rows
from repro.engine.kernels.window import Window

KEY_PASS = 32  # The keys in one pass over the matrix.
FOLD_PASS = tl.constexpr(32)  # The values in one pass of a flush.
PROBES = tl.constexpr(8)  # The rows of a product: this many for keys, then as many for queries.


def gdn_replay_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    states: Tensor,
    window: Window,
    rows: Rows,
) -> Tensor:
    batch, tokens, heads, value_size = v.shape
    key_heads, key_size = k.shape[2:]
    parts = (states, window.keys, window.deltas, window.decays, window.pending)
    assert tokens <= min(rows.table.shape[1], window.size, PROBES.value)
    assert all(part.stride(0) == states.stride(0) and part[0].is_contiguous() for part in parts)
    g, beta = g.contiguous(), beta.contiguous()
    if tokens == 1:
        return replay_one.step(q, k, v, g, beta, states, window, rows)
    out = v.new_empty(v.shape)
    _replay_kernel[heads, batch](
        *by_token(q), *by_token(k), *by_token(v), g, beta, out, *parts,
        states.stride(0), **row_arguments(rows), FLUSH=window.flush.kernel(), SIZE=window.size,
        T=tokens, HK=key_heads, HV=heads, DK=key_size, DV=value_size, PRECISION=precision(v),
        BK=block(key_size, 16), BW=block(window.size, 16), BV=block(value_size, 16),
        BC=KEY_PASS, num_warps=2, num_stages=3,
    )  # fmt: skip
    return out


# fmt: off
@triton.jit
def _replay_kernel(
    q: tl.tensor, q_stride: tl.tensor, k: tl.tensor, k_stride: tl.tensor,
    v: tl.tensor, v_stride: tl.tensor, g: tl.tensor, beta: tl.tensor, out: tl.tensor,
    matrix: tl.tensor, keys: tl.tensor, deltas: tl.tensor, decays: tl.tensor, counts: tl.tensor,
    slot_stride: tl.tensor, rows: tl.tuple, guard: tl.tuple,
    WIDTH: tl.constexpr, LOOKUP: tl.constexpr, STRAY: tl.constexpr,
    FLUSH: tl.constexpr, SIZE: tl.constexpr, PRECISION: tl.constexpr,
    T: tl.constexpr, HK: tl.constexpr, HV: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
    BK: tl.constexpr, BW: tl.constexpr, BV: tl.constexpr, BC: tl.constexpr,
) -> None:
    head, row = tl.program_id(0), tl.program_id(1)
    probe, lane, values = tl.arange(0, 2 * PROBES), tl.arange(0, BW), tl.arange(0, BV)[None, :]
    step, inside = probe % PROBES, values < DV
    token, is_key, is_query = row * T + step, probe < T, (probe >= PROBES) & (step < T)
    out += ((token * HV + head) * DV)[:, None] + values

    first, all_slots = peek(row, 0, rows, guard), peek(row, tl.minimum(probe, T - 1), rows, guard)
    source = source_of(row, rows, guard, WIDTH, LOOKUP, STRAY, False)
    pending = tl.maximum(tl.load(counts + source * slot_stride + head).to(tl.int32), 0)
    home = targets_of(first, source, guard, STRAY)
    if home == 0:
        tl.store(out, 0, mask=is_query[:, None] & inside)
        return
    matrix += home * slot_stride + head * DV * DK
    keys += home * slot_stride + head * SIZE * DK
    deltas += home * slot_stride + head * SIZE * DV
    decays += home * slot_stride + head * SIZE
    if FLUSH(pending, T, SIZE):
        window = (keys, deltas, decays, tl.minimum(pending, SIZE))
        for begin in range(0, DV, FOLD_PASS):
            fold(matrix, window, begin, DK, DV, BK, FOLD_PASS, BW, PRECISION)
        pending = 0
    # All threads must have read the count, and written the matrix, before any goes on.
    tl.debug_barrier()

    # The small loads go first, to arrive while the matrix streams.
    held = tl.minimum(pending, SIZE)
    old = lane < held
    old_deltas = tl.load(deltas + lane[:, None] * DV + values, mask=old[:, None] & inside, other=0)
    v += (token * v_stride)[:, None] + head * DV + values
    given = tl.load(v, mask=is_key[:, None] & inside, other=0)
    old_decay = tl.load(decays + lane, mask=old, other=0)
    decay = tl.load(decays + held - 1, mask=held > 0, other=0) + tl.zeros([2 * PROBES], tl.float32)
    for t in tl.static_range(T):
        decay += tl.where(step >= t, tl.load(g + (row * T + t) * HV + head), 0)
    strength = tl.load(beta + token * HV + head, mask=is_key, other=1)

    probes = tl.where(is_key, k + token * k_stride, q + token * q_stride)[:, None]
    probes, real = probes + head // (HV // HK) * DK, (is_key | is_query)[:, None]
    seen = tl.zeros([2 * PROBES, BV], tl.float32)
    from_old = tl.zeros([2 * PROBES, BW], tl.float32)
    from_new = tl.zeros([2 * PROBES, 2 * PROBES], tl.float32)
    for start in range(0, DK, BC):
        dims = start + tl.arange(0, BC)[None, :]
        there = (dims < DK) | (DK % BC == 0)
        x = tl.load(probes + dims, mask=real & there, other=0).to(tl.float32)
        cells = matrix + tl.trans(values) * DK + dims
        state = tl.load(cells, mask=tl.trans(inside) & there, other=0)
        old_keys = tl.load(keys + lane[:, None] * DK + dims, mask=old[:, None] & there, other=0)
        seen = tl.dot(x, tl.trans(state), seen, input_precision=PRECISION)
        from_old = tl.dot(x, tl.trans(old_keys), from_old, input_precision=PRECISION)
        from_new = tl.dot(x, tl.trans(x), from_new, input_precision=PRECISION)

    squares = tl.sum(tl.where(probe[:, None] == probe[None, :], from_new, 0), 1)
    norm = tl.rsqrt((squares + 1e-6) * tl.where(is_key, 1, DK))
    entry, dims = pending + probe, tl.arange(0, BK)[None, :]
    kept = is_key & (entry < SIZE)
    new_keys = tl.load(probes + dims, mask=kept[:, None] & (dims < DK), other=0) * norm[:, None]
    tl.store(keys + entry[:, None] * DK + dims, new_keys, mask=kept[:, None] & (dims < DK))
    tl.store(decays + entry, decay, mask=kept)
    targets = targets_of(all_slots, source, guard, STRAY)
    tl.store(counts + targets * slot_stride + head, entry + 1, mask=is_key & (targets != 0))

    # A delta contributes by the product of its key and this row's, times the decay between them.
    from_old *= norm[:, None] * tl.exp(tl.minimum(decay[:, None] - old_decay[None, :], 0))
    between = tl.exp(tl.minimum(decay[:, None] - decay[None, :], 0))
    from_new *= norm[:, None] * norm[None, :] * between
    seen *= (norm * tl.exp(decay))[:, None]
    seen = tl.dot(from_old, old_deltas, seen, input_precision=PRECISION)
    # A key's row becomes its delta: its strength times (its value less the state's prediction).
    sign = tl.where(is_key, -strength, 1)[:, None]
    result = (seen - given) * sign
    from_new = tl.where((step + (probe >= PROBES))[:, None] > probe[None, :], from_new, 0) * sign
    for t in tl.static_range(T):
        share = tl.sum(tl.where(probe[None, :] == t, from_new, 0), 1)
        result += share[:, None] * tl.sum(tl.where(probe[:, None] == t, result, 0), 0)[None, :]
    tl.store(deltas + entry[:, None] * DV + values, result, mask=kept[:, None] & inside)
    tl.store(out, result, mask=is_query[:, None] & inside)
# fmt: on
