"""What lives on the device between steps. Only work in the stream may touch it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from repro.engine.cache import FREE
from repro.engine.config import BLOCK_SIZE, EngineConfig
from repro.engine.kernels import twins
from repro.engine.kernels.lookup import Guard
from repro.engine.model_config import ModelConfig


def upload(values: Sequence[Any], device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Host values on the device, through pinned memory so that the host does not wait."""
    staged = torch.tensor(values, dtype=dtype, pin_memory=device.type == "cuda")
    return staged.to(device, non_blocking=True)


class Kernels:
    def __init__(self, device: torch.device) -> None:
        self.conv_step: Callable[..., Tensor] = twins.conv_step
        self.gdn_step: Callable[..., Tensor] = twins.gdn_step
        self.copy_state: Callable[..., None] = twins.copy_state
        self.paged_attention: Callable[..., Tensor] = twins.paged_attention
        if device.type == "cuda":
            from repro.engine.kernels import triton_attention, triton_state

            self.conv_step, self.gdn_step = triton_state.conv_step, triton_state.gdn_step
            self.copy_state = triton_state.copy_state
            self.paged_attention = triton_attention.paged_attention


class DeviceState:
    def __init__(self, config: EngineConfig, model: ModelConfig) -> None:
        self.device = device = torch.device(config.device)
        self.kernels = Kernels(device)
        heads, size = model.num_key_value_heads, model.head_dim
        # Never read before it is written, so the pages need not be touched now.
        self.kv = torch.empty(
            model.kv_layers, config.num_blocks, BLOCK_SIZE, 2, heads, size, device=device
        )
        # A slot holds all layers' recurrent state in one row, so a snapshot is one copy.
        matrix = (model.linear_num_value_heads, model.linear_value_head_dim, -1)
        sizes = [
            model.value_width * model.linear_key_head_dim,
            (model.linear_conv_kernel_dim - 1) * model.conv_width,
        ]
        self.states = torch.zeros(config.num_slots, model.gdn_layers * sum(sizes), device=device)
        parts = torch.split(self.states, sizes * model.gdn_layers, dim=1)
        self.matrices = [torch.unflatten(part, 1, matrix) for part in parts[::2]]
        self.tails = [torch.unflatten(part, 1, (-1, model.conv_width)) for part in parts[1::2]]
        owners = torch.full((config.num_slots,), FREE, device=device)
        self.guard = Guard(owners, config.allow_gpu_fault)

        def by_seat(*shape: int) -> Tensor:
            return torch.zeros(config.max_num_seqs + 1, *shape, dtype=torch.int64, device=device)

        self.block_table = by_seat(config.max_blocks)
        self.slots = by_seat(config.width)
        self.owner = by_seat()
        self.position = by_seat()  # Tokens computed, which the host learns a step late.
        self.accepted = by_seat()  # By the last step; 0 once the request has ended.
        self.tokens = by_seat(config.width)  # The next input: the last token drawn, then drafts.
