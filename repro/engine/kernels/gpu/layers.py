"""What a layer does to each token between its matrix products, one launch each."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from repro.engine.kernels.gpu.launch import block, by_token

GATE_BLOCK = 1024


def add_norm(x: Tensor, more: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    x, size = x.contiguous(), x.shape[-1]
    out, total = torch.empty_like(x), x if more is None else torch.empty_like(x)
    _add_norm_kernel[x.numel() // size,](
        x, more if more is None else more.contiguous(), weight, out, total, eps, size, block(size)
    )
    return out, total


def gated_norm(x: Tensor, z: Tensor, weight: Tensor, eps: float) -> Tensor:
    batch, tokens, heads, size = x.shape
    out = z.new_empty(z.shape)
    _gated_norm_kernel[batch * tokens, triton.cdiv(heads, 8)](
        x.contiguous(), *by_token(z), weight, out, eps, heads, size, 8, block(size)
    )
    return out


def norm_rotate(x: Tensor, weight: Tensor, eps: float, angles: Tensor) -> Tensor:
    batch, tokens, heads, size = x.shape
    out, x = x.new_empty(x.shape), x.flatten(0, 1)
    assert x.stride(2) == 1 and angles.shape[:2] == (batch, tokens)
    _rotate_kernel[len(x), heads](
        x, *x.stride()[:2], weight, angles.contiguous(), out, eps, size, angles.shape[-1],
        block(size), num_warps=1,
    )  # fmt: skip
    return out


def gates(a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    batch, tokens, heads = a.shape
    g, beta = a_log.new_empty(a.shape), a_log.new_empty(a.shape)
    _gates_kernel[batch * tokens,](
        *by_token(a), *by_token(b), a_log, dt_bias, g, beta, heads, block(heads), num_warps=1
    )
    return g, beta


def gate(x: Tensor, by: Tensor, silu: bool) -> Tensor:
    heads, size = x.shape[2:]
    out, x, by = by.new_empty(by.shape), x.flatten(0, 1), by.flatten(0, 1)
    assert x.stride(2) == by.stride(2) == 1
    _gate_kernel[len(x), triton.cdiv(heads * size, GATE_BLOCK)](
        x, *x.stride()[:2], by, *by.stride()[:2], out, heads, size, silu, GATE_BLOCK
    )
    return out


# fmt: off
@triton.jit
def _token() -> Any:
    return tl.program_id(0).to(tl.int64)


@triton.jit
def _add_norm_kernel(
    x: tl.tensor, more: tl.tensor, weight: tl.tensor, out: tl.tensor, total: tl.tensor,
    EPS: tl.constexpr, D: tl.constexpr, BD: tl.constexpr,
) -> None:
    dims = tl.arange(0, BD)
    at, inside = _token() * D + dims, dims < D
    y = tl.load(x + at, mask=inside, other=0)
    if more is not None:
        y += tl.load(more + at, mask=inside, other=0)
        tl.store(total + at, y, mask=inside)
    y = y.to(tl.float32)
    y *= tl.rsqrt(tl.sum(y * y) / D + EPS) * (1 + tl.load(weight + dims, mask=inside, other=0))
    tl.store(out + at, y, mask=inside)


@triton.jit
def _gated_norm_kernel(
    x: tl.tensor, z: tl.tensor, z_stride: tl.tensor, weight: tl.tensor, out: tl.tensor,
    EPS: tl.constexpr, H: tl.constexpr, D: tl.constexpr, BH: tl.constexpr, BD: tl.constexpr,
) -> None:
    head, dims = tl.program_id(1) * BH + tl.arange(0, BH)[:, None], tl.arange(0, BD)[None, :]
    cells, inside = head * D + dims, (head < H) & (dims < D)
    y = tl.load(x + _token() * H * D + cells, mask=inside, other=0).to(tl.float32)
    by = tl.load(z + _token() * z_stride + cells, mask=inside, other=0).to(tl.float32)
    scale = tl.load(weight + dims, mask=dims < D, other=0)
    y *= tl.rsqrt(tl.sum(y * y, 1) / D + EPS)[:, None] * scale
    tl.store(out + _token() * H * D + cells, y * by * tl.sigmoid(by), mask=inside)


@triton.jit
def _rotate_kernel(
    x: tl.tensor, token_stride: tl.tensor, head_stride: tl.tensor, weight: tl.tensor,
    angles: tl.tensor, out: tl.tensor,
    EPS: tl.constexpr, D: tl.constexpr, HALF: tl.constexpr, BD: tl.constexpr,
) -> None:
    head, dims = tl.program_id(1), tl.arange(0, BD)
    inside, turned, pair = dims < D, dims < 2 * HALF, (dims + HALF) % (2 * HALF)
    x += _token() * token_stride + head * head_stride
    y = tl.load(x + dims, mask=inside, other=0).to(tl.float32)
    norm = tl.rsqrt(tl.sum(y * y) / D + EPS)
    y *= 1 + tl.load(weight + dims, mask=inside, other=0)
    other = tl.load(x + pair, mask=turned, other=0) * (1 + tl.load(weight + pair))
    angle = tl.load(angles + _token() * HALF + dims % HALF, mask=turned, other=0)
    y = y * tl.cos(angle) + tl.where(dims < HALF, -other, other) * tl.sin(angle)
    tl.store(out + (_token() * tl.num_programs(1) + head) * D + dims, y * norm, mask=inside)


@triton.jit
def _gates_kernel(
    a: tl.tensor, a_stride: tl.tensor, b: tl.tensor, b_stride: tl.tensor, a_log: tl.tensor,
    dt_bias: tl.tensor, g: tl.tensor, beta: tl.tensor, H: tl.constexpr, BH: tl.constexpr,
) -> None:
    head = tl.arange(0, BH)
    inside = head < H
    bias = tl.load(dt_bias + head, mask=inside, other=0)
    x = tl.load(a + _token() * a_stride + head, mask=inside, other=0) + bias
    # A slow head's softplus is tiny, and log(1 + small) would round it away.
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (0.5 - small / 3))
    softplus = tl.maximum(x, 0) + tl.where(small < 1e-2, series, tl.log(1 + small))
    rate = tl.exp(tl.load(a_log + head, mask=inside, other=0))
    tl.store(g + _token() * H + head, -rate * softplus, mask=inside)
    strength = tl.load(b + _token() * b_stride + head, mask=inside, other=0).to(tl.float32)
    tl.store(beta + _token() * H + head, tl.sigmoid(strength), mask=inside)


@triton.jit
def _gate_kernel(
    x: tl.tensor, x_stride: tl.tensor, x_head_stride: tl.tensor,
    by: tl.tensor, by_stride: tl.tensor, by_head_stride: tl.tensor, out: tl.tensor,
    H: tl.constexpr, D: tl.constexpr, SILU: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    cells = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    head, dims, inside = cells // D, cells % D, cells < H * D
    y = tl.load(x + _token() * x_stride + head * x_head_stride + dims, mask=inside, other=0)
    by += _token() * by_stride + head * by_head_stride + dims
    z = tl.load(by, mask=inside, other=0).to(tl.float32)
    tl.store(out + _token() * H * D + cells, y * tl.sigmoid(z) * (z if SILU else 1), mask=inside)
# fmt: on
