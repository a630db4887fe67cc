"""The kernels in plain PyTorch. They compute in fp32 and return the type of their input."""

from repro.engine.kernels.twins.attention import attention_prefill, attention_step
from repro.engine.kernels.twins.layers import add_norm, gate, gated_norm, gates, norm_rotate
from repro.engine.kernels.twins.prefill import conv_prefill, gdn_prefill
from repro.engine.kernels.twins.replay import gdn_replay_step
from repro.engine.kernels.twins.sampling import pick
from repro.engine.kernels.twins.state import conv_step, copy_state, gdn_step, kda_step, mamba2_step

__all__ = [
    "add_norm", "attention_prefill", "attention_step", "conv_prefill", "conv_step", "copy_state",
    "gate", "gated_norm", "gates", "gdn_prefill", "gdn_replay_step", "gdn_step", "kda_step",
    "mamba2_step", "norm_rotate", "pick",
]  # fmt: skip
