"""The shape of a dense Qwen3.5 text model, as `config.json` gives it."""

from pathlib import Path

import msgspec


class Rope(msgspec.Struct, frozen=True):
    rope_theta: float = 1e7
    partial_rotary_factor: float = 0.25


class ModelConfig(msgspec.Struct, frozen=True, kw_only=True):
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layer_types: tuple[str, ...]
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    linear_num_key_heads: int
    linear_num_value_heads: int
    linear_key_head_dim: int
    linear_value_head_dim: int
    max_position_embeddings: int
    eos_token_id: int
    linear_conv_kernel_dim: int = 4
    rms_norm_eps: float = 1e-6
    rope_parameters: Rope = Rope()

    @classmethod
    def load(cls, folder: Path) -> "ModelConfig":
        return msgspec.json.decode((folder / "config.json").read_bytes(), type=cls)

    @property
    def key_width(self) -> int:
        return self.linear_num_key_heads * self.linear_key_head_dim

    @property
    def value_width(self) -> int:
        return self.linear_num_value_heads * self.linear_value_head_dim

    @property
    def conv_width(self) -> int:
        return 2 * self.key_width + self.value_width

    @property
    def gdn_layers(self) -> int:
        return self.layer_types.count("linear_attention")

    @property
    def kv_layers(self) -> int:
        """The full attention layers, and last the draft head's."""
        return self.layer_types.count("full_attention") + 1
