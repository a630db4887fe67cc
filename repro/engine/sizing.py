"""Chooses the settings that the user did not give, from the checkpoint and the free memory."""

from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import psutil
import torch

from repro.engine import weights
from repro.engine.config import BLOCK_SIZE, CHECKPOINT, GPU_REPLAY_WINDOW, EngineConfig
from repro.engine.device import DTYPES, kv_shape
from repro.engine.model_config import CheckpointError, ModelConfig
from repro.engine.state_pool import slot_floats
from repro.engine.tokenizer import end_tokens

SNAPSHOT_BYTES = 4 << 30
SHARE = 0.85  # The engine takes this share of the free memory, and leaves the rest for activations.
SCRATCH = 40  # Each logit of a full batch needs this many bytes, for the graphs and for sorting.


def configure(model: Path, device: str, **settings: Any) -> EngineConfig:
    """Chooses the settings that are None. A `ValueError` says what the user should change."""
    shape = ModelConfig.load(model)
    given = {name: value for name, value in settings.items() if value is not None}
    drafts = weights.has_draft_head(model)
    if given.get("speculative_tokens") and not drafts:
        raise CheckpointError(f"{model} has no draft head (mtp.*). Use --speculative-tokens 0.")
    if given.get("max_model_len", 0) > shape.max_position_embeddings:
        raise ValueError(f"--max-model-len is past the model's {shape.max_position_embeddings}.")
    # The window saves memory traffic, which is what bounds a GPU's step and not a CPU's.
    window = given.get("replay_window", 0 if device == "cpu" else GPU_REPLAY_WINDOW)
    chosen: dict[str, Any] = {
        "dtype": "float32" if device == "cpu" or shape.dtype == "float32" else "bfloat16",
        # The other cores are for the host's side of a step, and for whoever drives the engine.
        "threads": min(max(1, len(psutil.Process().cpu_affinity()) // 2), 8),
        "end_tokens": end_tokens(model),
        "max_model_len": min(EngineConfig.max_model_len, shape.max_position_embeddings),
        "speculative_tokens": EngineConfig.speculative_tokens * drafts,
        "replay_window": window,
        "num_snapshots": min(
            EngineConfig.num_snapshots, SNAPSHOT_BYTES // 4 // slot_floats(shape, window)
        ),
    }
    if model.resolve() != CHECKPOINT.resolve():
        chosen["served_model_name"] = model.resolve().name
    # The cache must hold one request, its draft tokens and the null block.
    if "max_model_len" in given:
        chosen["num_blocks"] = max(
            EngineConfig.num_blocks, given["max_model_len"] // BLOCK_SIZE + 4
        )
    config = EngineConfig(model=model, device=device, **chosen | given)
    free = psutil.virtual_memory().available if device == "cpu" else torch.cuda.mem_get_info()[0]
    return fit(config, shape, SHARE * free, set(given))


def memory_needed(config: EngineConfig, shape: ModelConfig) -> int:
    size, model = DTYPES[config.dtype].itemsize, weights.unallocated(shape, config.width > 1)
    return (
        size * (sum(w.numel() for w in model.parameters()) + prod(kv_shape(config, shape)))
        + 4 * config.num_slots * slot_floats(shape, config.replay_window)
        + SCRATCH * config.max_num_seqs * config.width * shape.vocab_size
    )


def fit(config: EngineConfig, shape: ModelConfig, budget: float, fixed: set[str]) -> EngineConfig:
    """Until the engine fits, halves the size that saves most, of those the user did not give."""
    while (needed := memory_needed(config, shape)) > budget:
        floors = {"num_snapshots": 8, "max_num_seqs": 1, "num_blocks": config.max_blocks + 1}
        halves: list[dict[str, Any]] = [
            {name: max(floor, getattr(config, name) // 2)}
            for name, floor in floors.items()
            if name not in fixed and getattr(config, name) > floor
        ]
        if not halves:
            raise ValueError(
                f"The model and its caches need {needed / 2**30:.1f} GiB, and {budget / 2**30:.1f} "
                "are available. Lower --max-model-len, --max-num-seqs or --num-gpu-blocks-override."
            )
        smaller = (replace(config, **half) for half in halves)
        config = min(smaller, key=lambda option: memory_needed(option, shape))
    return config
