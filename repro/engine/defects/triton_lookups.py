"""The faulty slot lookups as Triton functions. The sound one is `kernels.triton_lookup`."""

from typing import Any

import triton
import triton.language as tl


@triton.jit
def unbounded_lookup(
    row: tl.tensor, stride: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr
) -> Any:
    return tl.load(row + (count - 1) * stride * (WIDTH > 1))
