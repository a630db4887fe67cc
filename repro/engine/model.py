"""The Qwen3.5 text model and its multi-token-prediction head.

The layers hold weights only. Whatever looks back along the sequence goes through a `Memory`, so
training, prefill and decode share this code. Activations are [batch, tokens, ...].
"""

from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from repro.engine.kernels import Kernels
from repro.engine.kernels.linear import linear
from repro.engine.model_config import ModelConfig


class Memory(Protocol):
    @property
    def kernels(self) -> Kernels: ...

    def convolve(self, layer: int, inputs: Tensor, weight: Tensor) -> Tensor:
        """Causal convolution and SiLU of [B, T, C] by [C, K]."""

    def recur(self, layer: int, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        """The gated delta rule: q, k [B, T, Hk, dk] not yet normalised, v [B, T, Hv, dv]."""

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Causal attention: q [B, T, H, d], k and v [B, T, G, d]."""


class Weight(nn.Module):
    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape))


class Projections(Weight):
    """A checkpoint's projections of one input, stacked so that they are one matrix product."""

    def __init__(self, inputs: int, **outputs: int) -> None:
        super().__init__(sum(outputs.values()), inputs)
        self.names, self.sizes = list(outputs), list(outputs.values())

    def forward(self, x: Tensor) -> list[Tensor]:
        return list(linear(x, self.weight).split_with_sizes(self.sizes, dim=-1))


class Norm(Weight):
    def __init__(self, width: int, config: ModelConfig) -> None:
        super().__init__(width)
        self.eps = config.rms_norm_eps

    def of_sum(self, x: Tensor, more: Tensor | None, memory: Memory) -> tuple[Tensor, Tensor]:
        """The norm of x + more, and the sum."""
        return memory.kernels.add_norm(x, more, self.weight, self.eps)


def _heads(x: Tensor, size: int) -> Tensor:
    return x.view(*x.shape[:2], -1, size)


class Mlp(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size
        self.inputs = Projections(width, gate_proj=inner, up_proj=inner)
        self.down_proj = Weight(width, inner)

    def forward(self, x: Tensor, memory: Memory) -> Tensor:
        gate, up = self.inputs(x)
        gated = memory.kernels.gate(up.unsqueeze(2), gate.unsqueeze(2), silu=True)
        return linear(gated.flatten(2), self.down_proj.weight)


class GatedDeltaNet(nn.Module):
    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        self.config, self.index = config, index
        heads, values = config.linear_num_value_heads, config.value_width
        self.inputs = Projections(
            config.hidden_size,
            in_proj_qkv=config.conv_width,
            in_proj_z=values,
            in_proj_a=heads,
            in_proj_b=heads,
        )
        self.conv1d = Weight(config.conv_width, 1, config.linear_conv_kernel_dim)
        self.A_log = nn.Parameter(torch.empty(heads))
        self.dt_bias = nn.Parameter(torch.empty(heads))
        self.norm = Weight(config.linear_value_head_dim)
        self.out_proj = Weight(config.hidden_size, values)

    def forward(self, x: Tensor, memory: Memory) -> Tensor:
        config, kernels = self.config, memory.kernels
        keys, values = config.linear_key_head_dim, config.linear_value_head_dim
        mixed, z, a, b = self.inputs(x)
        mixed = memory.convolve(self.index, mixed, self.conv1d.weight[:, 0])
        q, k, v = mixed.split_with_sizes([config.key_width] * 2 + [config.value_width], dim=-1)
        g, beta = kernels.gates(a, b, self.A_log, self.dt_bias)
        read = memory.recur(
            self.index, _heads(q, keys), _heads(k, keys), _heads(v, values), g, beta
        )
        gated = kernels.gated_norm(read, _heads(z, values), self.norm.weight, config.rms_norm_eps)
        return linear(gated.flatten(2), self.out_proj.weight)


class GatedAttention(nn.Module):
    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        self.index, self.size = index, config.head_dim
        inner, shared = (
            n * self.size for n in (config.num_attention_heads, config.num_key_value_heads)
        )
        self.inputs = Projections(
            config.hidden_size, q_proj=2 * inner, k_proj=shared, v_proj=shared
        )
        self.o_proj = Weight(config.hidden_size, inner)
        self.q_norm, self.k_norm = Norm(self.size, config), Norm(self.size, config)

    def project(self, x: Tensor, angles: Tensor, memory: Memory) -> tuple[Tensor, Tensor, Tensor]:
        """Each head's raw query beside its gate, and the finished keys and values."""
        q, k, v = self.inputs(x)
        norm = self.k_norm
        k = memory.kernels.norm_rotate(_heads(k, self.size), norm.weight, norm.eps, angles)
        return _heads(q, 2 * self.size), k, _heads(v, self.size)

    def forward(self, x: Tensor, angles: Tensor, memory: Memory) -> Tensor:
        both, k, v = self.project(x, angles, memory)
        q, gate = both.chunk(2, dim=-1)
        q = memory.kernels.norm_rotate(q, self.q_norm.weight, self.q_norm.eps, angles)
        gated = memory.kernels.gate(memory.attend(self.index, q, k, v), gate, silu=False)
        return linear(gated.flatten(2), self.o_proj.weight)


class Layer(nn.Module):
    """`index` counts the layers of this kind, and so picks the layer's part of the cache."""

    def __init__(self, config: ModelConfig, kind: str, index: int) -> None:
        super().__init__()
        self.recurrent = kind == "linear_attention"
        if self.recurrent:
            self.linear_attn = GatedDeltaNet(config, index)
        else:
            self.self_attn = GatedAttention(config, index)
        self.input_layernorm = Norm(config.hidden_size, config)
        self.post_attention_layernorm = Norm(config.hidden_size, config)
        self.mlp = Mlp(config)

    def forward(
        self, x: Tensor, more: Tensor | None, angles: Tensor, memory: Memory
    ) -> tuple[Tensor, Tensor]:
        """Takes and gives the residual stream as two terms, which the next norm adds."""
        y, x = self.input_layernorm.of_sum(x, more, memory)
        mixed = self.linear_attn(y, memory) if self.recurrent else self.self_attn(y, angles, memory)
        y, x = self.post_attention_layernorm.of_sum(x, mixed, memory)
        return x, self.mlp(y, memory)


class Trunk(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        kinds = config.kinds
        self.embed_tokens = Weight(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(
            Layer(config, kind, kinds[:at].count(kind)) for at, kind in enumerate(kinds)
        )
        self.norm = Norm(config.hidden_size, config)


class DraftHead(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.pre_fc_norm_embedding = Norm(width, config)
        self.pre_fc_norm_hidden = Norm(width, config)
        self.fc = Weight(width, 2 * width)
        self.layers = nn.ModuleList([Layer(config, "full_attention", config.kv_layers - 1)])
        self.norm = Norm(width, config)

    @property
    def layer(self) -> Layer:
        layer = self.layers[0]
        assert isinstance(layer, Layer)
        return layer

    def join(self, embedding: Tensor, hidden: Tensor, memory: Memory) -> Tensor:
        embedding, _ = self.pre_fc_norm_embedding.of_sum(embedding, None, memory)
        hidden, _ = self.pre_fc_norm_hidden.of_sum(hidden, None, memory)
        return linear(torch.cat([embedding, hidden], dim=-1), self.fc.weight)


class Model(nn.Module):
    """Its weights are unset: `weights.load` or the trainer fills them."""

    frequencies: Tensor

    def __init__(self, config: ModelConfig, drafts: bool = True) -> None:
        super().__init__()
        self.config = config
        self.model = Trunk(config)
        if drafts:
            self.mtp = DraftHead(config)
        if not config.tie_word_embeddings:
            self.lm_head = Weight(config.vocab_size, config.hidden_size)
        turned = int(config.head_dim * config.partial_rotary_factor)
        exponents = torch.arange(0, turned, 2, device="cpu").float() / turned
        self.register_buffer("frequencies", 1.0 / config.rope_theta**exponents, persistent=False)

    def angles(self, positions: Tensor) -> Tensor:
        return positions[..., None] * self.frequencies

    def forward(self, tokens: Tensor, angles: Tensor, memory: Memory) -> Tensor:
        """Hidden states after the final norm, which is where the draft head takes them."""
        x, more = self._embed(tokens), None
        for layer in self.model.layers:
            x, more = layer(x, more, angles, memory)
        return self.model.norm.of_sum(x, more, memory)[0]

    def draft(self, following: Tensor, hidden: Tensor, angles: Tensor, memory: Memory) -> Tensor:
        """From position t's hidden state and token t+1, the state that predicts token t+2."""
        x = self.mtp.join(self._embed(following), hidden, memory)
        x, more = self.mtp.layer(x, None, angles, memory)
        return self.mtp.norm.of_sum(x, more, memory)[0]

    def draft_keys_values(
        self, following: Tensor, hidden: Tensor, angles: Tensor, memory: Memory
    ) -> tuple[Tensor, Tensor]:
        """Computes only the draft head's keys and values, since nothing is drafted inside a
        prompt."""
        x, layer = self.mtp.join(self._embed(following), hidden, memory), self.mtp.layer
        y, _ = layer.input_layernorm.of_sum(x, None, memory)
        return layer.self_attn.project(y, angles, memory)[1:]

    def logits(self, hidden: Tensor) -> Tensor:
        head = self.model.embed_tokens if self.config.tie_word_embeddings else self.lm_head
        return linear(hidden, head.weight)

    def _embed(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.model.embed_tokens.weight)
