"""A checkpoint's tensors: one file or shards, with or without the multimodal wrapper's prefix."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from repro.engine.model import Model, Projections
from repro.engine.model_config import CheckpointError, ModelConfig, read_json


def published(model: Model) -> dict[str, Tensor]:
    """Views of the model's weights, under the names and in the shapes of a checkpoint."""
    tensors: dict[str, Tensor] = dict(model.state_dict())
    for path, module in model.named_modules():
        if isinstance(module, Projections):
            parts = tensors.pop(f"{path}.weight").split_with_sizes(module.sizes)
            names = (f"{path.rpartition('.')[0]}.{name}.weight" for name in module.names)
            tensors.update(zip(names, parts, strict=True))
    return tensors


def locate(folder: Path) -> dict[str, tuple[Path, str]]:
    """For each tensor's name without the wrapper's prefix: its file, and its name there."""
    shards = read_json(folder / "model.safetensors.index.json").get("weight_map", {})
    if not isinstance(shards, dict):
        raise CheckpointError(f"The index in {folder} has no map of weights to files.")
    found: dict[str, tuple[Path, str]] = {}
    for path in sorted({folder / str(name) for name in shards.values() or ["model.safetensors"]}):
        try:
            with safe_open(path, "pt") as file:
                names = file.keys()
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"Cannot read {path}: {error}") from error
        found |= {name.replace("model.language_model.", "model."): (path, name) for name in names}
    return found


def has_draft_head(folder: Path) -> bool:
    return "mtp.fc.weight" in locate(folder)


def unallocated(config: ModelConfig, drafts: bool) -> Model:
    with torch.device("meta"):
        return Model(config, drafts).requires_grad_(False)


def load(folder: Path, device: str, dtype: torch.dtype, drafts: bool) -> Model:
    """Matrices take `dtype`. Norms, gates and convolutions are small, and stay in fp32."""
    model, places = unallocated(ModelConfig.load(folder), drafts), locate(folder)
    empty = {
        name: torch.empty(w.shape, dtype=dtype if w.ndim == 2 else torch.float32, device=device)
        for name, w in model.state_dict().items()
    }
    model.load_state_dict(empty, assign=True)
    for name, weight in published(model).items():
        if name not in places:
            raise CheckpointError(f"The checkpoint in {folder} has no tensor {name}.")
        path, stored = places[name]
        with safe_open(path, "pt") as file:
            values = file.get_tensor(stored)
        if values.shape != weight.shape:
            raise CheckpointError(
                f"{stored} in {path} has shape {list(values.shape)}, but config.json makes it "
                f"{list(weight.shape)}."
            )
        weight.copy_(values)
    return model.to(device)
