"""The Qwen3.5 text model and its multi-token-prediction head, under the checkpoint's own names.

The layers hold weights only. Whatever looks back along the sequence goes through a `Memory`, so
training, prefill and decode share this code. Activations are [batch, tokens, ...].
"""

from pathlib import Path
from typing import Protocol

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from repro.engine.model_config import ModelConfig

Rotation = tuple[Tensor, Tensor]


class Memory(Protocol):
    def convolve(self, layer: int, inputs: Tensor, weight: Tensor) -> Tensor:
        """Causal convolution and SiLU of [B, T, C] by [C, K]."""

    def recur(self, layer: int, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        """The gated delta rule: q, k [B, T, Hk, dk] not yet normalised, v [B, T, Hv, dv]."""

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Causal attention: q [B, T, H, d], k and v [B, T, G, d]."""


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class Norm(nn.Module):
    """RMS norm that scales by `offset + weight`. Only the GDN output norm has offset 0."""

    def __init__(self, width: int, eps: float, offset: float = 1.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((width,), 1.0 - offset))
        self.eps, self.offset = eps, offset

    def forward(self, x: Tensor) -> Tensor:
        x = x.float()
        scale = torch.rsqrt((x * x).mean(-1, keepdim=True) + self.eps)
        return x * scale * (self.offset + self.weight)


class Mlp(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate_proj = _linear(config.hidden_size, config.intermediate_size)
        self.up_proj = _linear(config.hidden_size, config.intermediate_size)
        self.down_proj = _linear(config.intermediate_size, config.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))
        return out


class GatedDeltaNet(nn.Module):
    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        self.config, self.index = config, index
        width, heads, channels = (
            config.hidden_size,
            config.linear_num_value_heads,
            config.conv_width,
        )
        self.in_proj_qkv = _linear(width, channels)
        self.in_proj_z = _linear(width, config.value_width)
        self.in_proj_a = _linear(width, heads)
        self.in_proj_b = _linear(width, heads)
        self.conv1d = nn.Conv1d(
            channels, channels, config.linear_conv_kernel_dim, groups=channels, bias=False
        )
        self.A_log = nn.Parameter(torch.zeros(heads))
        self.dt_bias = nn.Parameter(torch.zeros(heads))
        self.norm = Norm(config.linear_value_head_dim, config.rms_norm_eps, offset=0.0)
        self.out_proj = _linear(config.value_width, width)

    def forward(self, x: Tensor, memory: Memory) -> Tensor:
        config = self.config
        mixed = memory.convolve(self.index, self.in_proj_qkv(x), self.conv1d.weight[:, 0])
        q, k, v = mixed.split_with_sizes([config.key_width] * 2 + [config.value_width], dim=-1)
        keys, values = (-1, config.linear_key_head_dim), (-1, config.linear_value_head_dim)
        g = -self.A_log.exp() * F.softplus(self.in_proj_a(x).float() + self.dt_bias)
        beta = self.in_proj_b(x).float().sigmoid()
        q, k = torch.unflatten(q, -1, keys), torch.unflatten(k, -1, keys)
        read = memory.recur(self.index, q, k, torch.unflatten(v, -1, values), g, beta)
        out: Tensor = self.out_proj(self.norm(read).flatten(-2) * F.silu(self.in_proj_z(x)))
        return out


def _rotate(x: Tensor, rotation: Rotation) -> Tensor:
    cos, sin = rotation
    half = cos.shape[-1]
    a, b, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)


class GatedAttention(nn.Module):
    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        self.index, self.size = index, config.head_dim
        width, inner = config.hidden_size, config.num_attention_heads * self.size
        self.q_proj = _linear(width, 2 * inner)
        self.k_proj = _linear(width, config.num_key_value_heads * self.size)
        self.v_proj = _linear(width, config.num_key_value_heads * self.size)
        self.o_proj = _linear(inner, width)
        self.q_norm = Norm(self.size, config.rms_norm_eps)
        self.k_norm = Norm(self.size, config.rms_norm_eps)

    def keys_values(self, x: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        k = self.k_norm(self.k_proj(x).unflatten(-1, (-1, self.size)))
        return _rotate(k, rotation), self.v_proj(x).unflatten(-1, (-1, self.size))

    def forward(self, x: Tensor, rotation: Rotation, memory: Memory) -> Tensor:
        q, gate = self.q_proj(x).unflatten(-1, (-1, 2 * self.size)).chunk(2, dim=-1)
        q = _rotate(self.q_norm(q), rotation)
        read = memory.attend(self.index, q, *self.keys_values(x, rotation))
        out: Tensor = self.o_proj((read * gate.sigmoid()).flatten(-2))
        return out


class Layer(nn.Module):
    """`index` counts the layers of this kind, and so picks the layer's part of the cache."""

    def __init__(self, config: ModelConfig, kind: str, index: int) -> None:
        super().__init__()
        self.recurrent = kind == "linear_attention"
        if self.recurrent:
            self.linear_attn = GatedDeltaNet(config, index)
        else:
            self.self_attn = GatedAttention(config, index)
        self.input_layernorm = Norm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = Norm(config.hidden_size, config.rms_norm_eps)
        self.mlp = Mlp(config)

    def forward(self, x: Tensor, rotation: Rotation, memory: Memory) -> Tensor:
        y = self.input_layernorm(x)
        if self.recurrent:
            x = x + self.linear_attn(y, memory)
        else:
            x = x + self.self_attn(y, rotation, memory)
        out: Tensor = x + self.mlp(self.post_attention_layernorm(x))
        return out


class Trunk(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        kinds = config.layer_types
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(
            Layer(config, kind, kinds[:at].count(kind)) for at, kind in enumerate(kinds)
        )
        self.norm = Norm(config.hidden_size, config.rms_norm_eps)


class DraftHead(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, eps = config.hidden_size, config.rms_norm_eps
        self.pre_fc_norm_embedding = Norm(width, eps)
        self.pre_fc_norm_hidden = Norm(width, eps)
        self.fc = _linear(2 * width, width)
        self.layers = nn.ModuleList([Layer(config, "full_attention", config.kv_layers - 1)])
        self.norm = Norm(width, eps)

    @property
    def layer(self) -> Layer:
        layer = self.layers[0]
        assert isinstance(layer, Layer)
        return layer

    def join(self, embedding: Tensor, hidden: Tensor) -> Tensor:
        both = [self.pre_fc_norm_embedding(embedding), self.pre_fc_norm_hidden(hidden)]
        out: Tensor = self.fc(torch.cat(both, dim=-1))
        return out


class Model(nn.Module):
    frequencies: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.model = Trunk(config)
        self.mtp = DraftHead(config)
        rope = config.rope_parameters
        turned = int(config.head_dim * rope.partial_rotary_factor)
        frequencies = 1.0 / rope.rope_theta ** (torch.arange(0, turned, 2).float() / turned)
        self.register_buffer("frequencies", frequencies, persistent=False)

    @classmethod
    def load(cls, folder: Path, device: torch.device) -> "Model":
        """In fp32, whatever the file holds."""
        model = cls(ModelConfig.load(folder))
        model.load_state_dict(load_file(folder / "model.safetensors"))
        return model.to(device).requires_grad_(False)

    def rotation(self, positions: Tensor) -> Rotation:
        angles = positions[..., None, None].float() * self.frequencies
        return angles.cos(), angles.sin()

    def forward(self, tokens: Tensor, rotation: Rotation, memory: Memory) -> Tensor:
        """Hidden states after the final norm, which is where the draft head takes them."""
        x = self.model.embed_tokens(tokens)
        for layer in self.model.layers:
            x = layer(x, rotation, memory)
        out: Tensor = self.model.norm(x)
        return out

    def draft(
        self, following: Tensor, hidden: Tensor, rotation: Rotation, memory: Memory
    ) -> Tensor:
        """From position t's hidden state and token t+1, the state that predicts token t+2."""
        x = self.mtp.join(self.model.embed_tokens(following), hidden)
        out: Tensor = self.mtp.norm(self.mtp.layer(x, rotation, memory))
        return out

    def draft_keys_values(
        self, following: Tensor, hidden: Tensor, rotation: Rotation
    ) -> tuple[Tensor, Tensor]:
        """All that a prompt needs of the draft head, since nothing is drafted inside it."""
        x = self.mtp.join(self.model.embed_tokens(following), hidden)
        return self.mtp.layer.self_attn.keys_values(self.mtp.layer.input_layernorm(x), rotation)

    def logits(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.model.embed_tokens.weight)
