"""The slot lookup and the guard as Triton functions, shared by the kernels that touch state."""

from typing import Any

import triton
import triton.language as tl

from repro.engine.kernels.lookup import Rows

# In elements from the owner table: 1 TiB below it, a valid address at which nothing is mapped.
UNMAPPED = tl.constexpr(-(1 << 37))


def row_arguments(rows: Rows) -> dict[str, Any]:
    """What every state kernel takes in order to find and check its slots."""
    assert rows.counts.is_contiguous() and rows.owners.is_contiguous()
    return {
        "table": rows.table,
        "row_stride": rows.table.stride(0),
        "column_stride": rows.table.stride(1),
        "counts": rows.counts,
        "row_owners": rows.owners,
        "owners": rows.guard.owners,
        "slots": len(rows.guard.owners),
        "flag": rows.guard.flag,
        "WIDTH": rows.table.shape[1],
        "LOOKUP": rows.lookup.kernel(),
        "STRAY": rows.guard.stray_reads,
    }


@triton.jit
def bounded_lookup(row: tl.tensor, stride: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr) -> Any:
    return tl.load(row + (count - 1) * stride, mask=(count >= 1) & (count <= WIDTH), other=0)


@triton.jit
def admit(
    slot: tl.tensor,
    owner: tl.tensor,
    owners: tl.tensor,
    slots: tl.tensor,
    flag: tl.tensor,
    STRAY: tl.constexpr,
) -> Any:
    """`slot`, or the null slot if `owner` may not use it."""
    inside = (slot >= 0) & (slot < slots)
    wild = (slot != 0) & (~inside | (tl.load(owners + slot, mask=inside, other=0) != owner))
    if wild:
        if tl.atomic_xchg(flag, 1) == 0:
            tl.store(flag + 1, slot)
            tl.store(flag + 2, owner)
        if STRAY:
            # A read, and only a read. Its value is stored so that the compiler keeps it.
            tl.store(flag + 1, tl.load(owners + UNMAPPED))
    return tl.where(wild, 0, slot)
