"""The engine's settings. Importing this is cheap: no torch."""

from dataclasses import dataclass
from pathlib import Path

CHECKPOINT = Path(__file__).parent / "checkpoint"
BLOCK_SIZE = 16
NULL = 0  # The block, state slot and seat that padding and discarded rows point at.
# Two steps in flight must cross at most one block boundary, as they share one snapshot slot.
MAX_SPECULATIVE_TOKENS = BLOCK_SIZE // 2 - 1
MAX_TOP_LOGPROBS = 20


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    model: Path = CHECKPOINT
    served_model_name: str = "repro-tiny"
    device: str = "cpu"
    max_model_len: int = 65536
    max_num_seqs: int = 128
    num_blocks: int = 16384
    num_snapshots: int = 512
    speculative_tokens: int = 3
    async_scheduling: bool = True
    prefix_caching: bool = True
    prefill_chunk: int | None = None
    stall_ms: float = 0
    allow_gpu_fault: bool = False

    def __post_init__(self) -> None:
        if self.num_blocks <= self.max_blocks:
            raise ValueError(
                f"{self.num_blocks} cache blocks cannot hold one request of {self.max_model_len} "
                f"tokens. Raise --num-gpu-blocks-override to {self.max_blocks + 1}, or lower "
                "--max-model-len."
            )
        if self.allow_gpu_fault and self.device == "cpu":
            raise ValueError("--allow-gpu-fault needs a GPU, and the engine is on the CPU.")

    @property
    def width(self) -> int:
        """The tokens that a row feeds to one step: the last one drawn, and the drafts."""
        return self.speculative_tokens + 1

    def blocks_for(self, tokens: int) -> int:
        """With room past the host's count for the step in flight, the next, and its drafts."""
        return -(-(tokens + 3 * self.width) // BLOCK_SIZE)

    @property
    def max_blocks(self) -> int:
        return self.blocks_for(self.max_model_len)

    @property
    def num_slots(self) -> int:
        """The null slot, each seat's working slots and next snapshot, and the cached snapshots."""
        return 1 + self.max_num_seqs * (self.width + 1) + self.num_snapshots
