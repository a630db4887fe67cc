"""The CPU's kernels: C for the steps that are many small operations in PyTorch, else the reference.

Importing this raises OSError if the C files were not compiled when the package was installed.
"""

from repro.engine.kernels.cpu.fused import (
    add_norm,
    attention_step,
    conv_step,
    gated_norm,
    gdn_step,
    norm_rotate,
)
from repro.engine.kernels.reference import (
    attention_prefill,
    conv_prefill,
    copy_state,
    gate,
    gates,
    gdn_prefill,
    gdn_replay_step,
    kda_step,
    mamba2_step,
    pick,
)

__all__ = [
    "add_norm", "attention_prefill", "attention_step", "conv_prefill", "conv_step", "copy_state",
    "gate", "gated_norm", "gates", "gdn_prefill", "gdn_replay_step", "gdn_step", "kda_step",
    "mamba2_step", "norm_rotate", "pick",
]  # fmt: skip
