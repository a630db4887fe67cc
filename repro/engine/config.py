"""The engine's settings. It does not import torch, so the CLI can import it."""

from dataclasses import dataclass
from pathlib import Path

CHECKPOINT = Path(__file__).parent / "checkpoint"
BLOCK_SIZE = 16
NULL = 0  # Padding and discarded rows point at this block, state slot and request index.
# A running request owns slots under a positive number. These are the other owners.
CACHED, FREE = -1, -2
# Two steps in flight must cross at most one block boundary, as they share one snapshot slot.
MAX_SPECULATIVE_TOKENS = BLOCK_SIZE // 2 - 1
MAX_TOP_LOGPROBS = 20
GPU_REPLAY_WINDOW, MAX_REPLAY_WINDOW = 16, 32
INJECTION_POINTS = ("submit", "draw", "sampler-read", "readback")


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """The defaults suit the bundled model. `sizing.configure` gives those for any other."""

    model: Path = CHECKPOINT
    served_model_name: str = "repro-tiny"
    end_tokens: tuple[int, ...] = (2,)
    device: str = "cpu"
    dtype: str = "float32"
    threads: int = 1
    max_model_len: int = 65536
    max_num_seqs: int = 128
    num_blocks: int = 16384
    num_snapshots: int = 512
    speculative_tokens: int = 3
    async_scheduling: bool = True
    prefix_caching: bool = True
    prefill_chunk: int | None = None
    replay_window: int = 0
    enforce_eager: bool = False
    inject: tuple[tuple[str, float], ...] = ()  # Each injection point comes with its failure rate.
    seed: int = 0  # It seeds the injected failures and the numeric noise.
    stall_ms: float = 0
    allow_gpu_fault: bool = False

    def __post_init__(self) -> None:
        if self.num_blocks <= self.max_blocks:
            raise ValueError(
                f"{self.num_blocks} cache blocks cannot hold one request of {self.max_model_len} "
                f"tokens. Raise --num-gpu-blocks-override to {self.max_blocks + 1}, or lower "
                "--max-model-len."
            )
        if 0 < self.replay_window < self.width:
            raise ValueError(
                f"--replay-window must hold one step's {self.width} tokens, or be 0 for none."
            )
        if self.allow_gpu_fault and self.device == "cpu":
            raise ValueError("--allow-gpu-fault needs a GPU, and the engine is on the CPU.")

    @property
    def width(self) -> int:
        """The number of tokens that a row feeds to one step: the last sampled one and the
        drafts."""
        return self.speculative_tokens + 1

    @property
    def graphs(self) -> bool:
        return self.device != "cpu" and not self.enforce_eager

    def blocks_for(self, tokens: int) -> int:
        """Includes room for the step in flight, the next step and its draft tokens."""
        return -(-(tokens + 3 * self.width) // BLOCK_SIZE)

    @property
    def max_blocks(self) -> int:
        return self.blocks_for(self.max_model_len)

    @property
    def num_slots(self) -> int:
        """Counts the null slot, each request's slots and next snapshot, and cached snapshots."""
        return 1 + self.max_num_seqs * (self.width + 1) + self.num_snapshots
