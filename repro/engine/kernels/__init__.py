"""Device code.

Each Triton kernel in `gpu` and each C kernel in `cpu` has a plain fp32 PyTorch kernel of the same
name in `reference`, which documents it and checks it in tests.
"""

import logging
from collections.abc import Callable
from functools import cache
from typing import Protocol

from torch import Tensor

from repro.engine.kernels import reference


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


@cache
def kernels_for(device: str) -> Kernels:
    if device != "cpu":
        # The import is late because Triton is slow to import, and exists only on Linux.
        from repro.engine.kernels import gpu

        return gpu
    try:
        from repro.engine.kernels import cpu
    except OSError:
        logging.getLogger(__name__).info(
            "The CPU kernels were not compiled, so PyTorch's slower ones run in their place. "
            "To get them, install repro again where there is a C compiler."
        )
        return reference
    return cpu
