"""What the kernels' launchers share."""

import torch
from torch import Tensor


def by_token(x: Tensor) -> tuple[Tensor, int]:
    """x [B, T, ...], perhaps a slice of a wider projection, and its stride between tokens."""
    x = x.flatten(0, 1)
    x = x if x[0].is_contiguous() else x.contiguous()
    return x, x.stride(0)


def block(size: int, least: int = 1) -> int:
    """The power of two that holds `size`. A matrix product needs at least 16."""
    return max(least, 1 << (size - 1).bit_length())


def precision(x: Tensor) -> str:
    """For fp32 products on tensor cores: three passes keep fp32, and one is finer than bf16."""
    return "tf32x3" if x.dtype == torch.float32 else "tf32"
