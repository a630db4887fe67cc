"""Calls the kernels of the C files beside this one. They compute in fp32, on one thread."""

from ctypes import CDLL, c_float, c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from repro.engine.kernels import reference
from repro.engine.kernels.lookup import Rows

_LIBRARY = CDLL(str(Path(__file__).with_name("_compiled.abi3.so")))
_SCALARS: dict[type, Any] = {int: c_int64, float: c_float}


def _call(kernel: str, *arguments: Tensor | float) -> None:
    passed = [
        c_void_p(each.data_ptr()) if isinstance(each, Tensor) else _SCALARS[type(each)](each)
        for each in arguments
    ]
    if getattr(_LIBRARY, kernel)(*passed):
        raise IndexError(f"{kernel} was given an index that is out of range.")


def _dense(*tensors: Tensor) -> list[Tensor]:
    return [tensor.float().contiguous() for tensor in tensors]


def _slots(states: Tensor, rows: Rows, tokens: int) -> tuple[Tensor, int, int, Tensor, Tensor]:
    assert states.dtype == torch.float32 and states[0].is_contiguous()
    targets = rows.targets.narrow(1, 0, tokens).contiguous()
    return states, states.shape[0], states.stride(0), rows.sources.contiguous(), targets


def _norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out, size = torch.empty(x.shape), x.shape[-1]
    _call("norm", out, *_dense(x, weight), x.numel() // size, size, float(eps))
    return out


def add_norm(x: Tensor, more: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x if more is None else x + more
    return _norm(total, weight, eps).to(total.dtype), total


def gated_norm(x: Tensor, z: Tensor, weight: Tensor, eps: float) -> Tensor:
    out, size = torch.empty(x.shape), x.shape[-1]
    _call("gated_norm", out, *_dense(x, z, weight), x.numel() // size, size, float(eps))
    return out.to(z.dtype)


def norm_rotate(x: Tensor, weight: Tensor, eps: float, angles: Tensor) -> Tensor:
    out, (batch, tokens, heads, size) = _norm(x, weight, eps), x.shape
    assert angles.shape[:2] == (batch, tokens) and 2 * angles.shape[2] <= size
    turns = _dense(angles.cos(), angles.sin())
    _call("rotate", out, *turns, batch * tokens, heads, size, angles.shape[2])
    return out.to(x.dtype)


def conv_step(inputs: Tensor, weight: Tensor, states: Tensor, rows: Rows) -> Tensor:
    out, slots = torch.zeros(inputs.shape), _slots(states, rows, inputs.shape[1])
    _call("conv_step", out, *_dense(inputs, weight.t()), *inputs.shape, weight.shape[1], *slots)
    return out.to(inputs.dtype)


def gdn_step(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, rows: Rows
) -> Tensor:
    out, slots = torch.zeros(v.shape), _slots(states, rows, v.shape[1])
    _call("gdn_step", out, *_dense(q, k, v, g, beta), *k.shape, *v.shape[2:], *slots)
    return out.to(v.dtype)


def attention_step(
    q: Tensor, cache: Tensor, block_table: Tensor, request_indices: Tensor, lengths: Tensor
) -> Tensor:
    if cache.dtype != torch.float32:
        return reference.attention_step(q, cache, block_table, request_indices, lengths)
    assert cache.is_contiguous() and block_table.is_contiguous()
    out = torch.zeros(q.shape)
    requests, columns = block_table.shape
    paged = (cache, cache.shape[0], cache.shape[3], block_table, requests, columns)
    rows = (request_indices.contiguous(), lengths.contiguous())
    _call("attention_step", out, *_dense(q), *q.shape, *paged, *rows)
    return out.to(q.dtype)
