"""Device code. Each Triton kernel in `gpu` has a plain fp32 PyTorch twin of the same name in
`twins`, which documents it, is the reference in tests, and serves on a CPU."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from repro.engine.kernels import twins


class Kernels(Protocol):
    add_norm: Callable[..., tuple[Tensor, Tensor]]
    gated_norm: Callable[..., Tensor]
    norm_rotate: Callable[..., Tensor]
    gates: Callable[..., tuple[Tensor, Tensor]]
    gate: Callable[..., Tensor]
    conv_step: Callable[..., Tensor]
    gdn_step: Callable[..., Tensor]
    kda_step: Callable[..., Tensor]
    mamba2_step: Callable[..., Tensor]
    gdn_replay_step: Callable[..., Tensor]
    copy_state: Callable[..., None]
    conv_prefill: Callable[..., Tensor]
    gdn_prefill: Callable[..., Tensor]
    attention_step: Callable[..., Tensor]
    attention_prefill: Callable[..., Tensor]
    pick: Callable[..., Tensor]


def kernels_for(device: str) -> Kernels:
    if device == "cpu":
        return twins
    from repro.engine.kernels import gpu  # Late: Triton is slow to import, and only on Linux.

    return gpu
