"""`repro serve`: the one command that imports the engine."""

import os
import sys
from typing import Any

import click

from repro.engine.config import BLOCK_SIZE, MAX_SPECULATIVE_TOKENS, EngineConfig
from repro.engine.defects import DEFECTS


@click.command(context_settings={"show_default": True})
@click.option("--port", type=click.IntRange(0, 65535), default=8000)
@click.option("--host", default="127.0.0.1")
@click.option(
    "--defect",
    "defects",
    type=click.Choice(list(DEFECTS)),
    multiple=True,
    help="Plant a known defect. May be repeated.",
)
@click.option("--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto")
@click.option("--served-model-name", default=EngineConfig.served_model_name)
@click.option(
    "--async-scheduling/--no-async-scheduling",
    default=True,
    help="Prepare the next step while this one runs.",
)
@click.option("--enable-prefix-caching/--no-enable-prefix-caching", "prefix_caching", default=True)
@click.option(
    "--speculative-tokens",
    type=click.IntRange(0, MAX_SPECULATIVE_TOKENS),
    default=EngineConfig.speculative_tokens,
    help="Drafts a step; 0 turns them off.",
)
@click.option(
    "--max-model-len",
    type=click.IntRange(2 * BLOCK_SIZE, EngineConfig.max_model_len),
    default=EngineConfig.max_model_len,
)
@click.option("--max-num-seqs", type=click.IntRange(1, 4096), default=EngineConfig.max_num_seqs)
@click.option(
    "--num-gpu-blocks-override",
    "num_blocks",
    type=click.IntRange(2),
    default=EngineConfig.num_blocks,
    help=f"KV cache size, in blocks of {BLOCK_SIZE} tokens.",
)
@click.option(
    "--prefill-chunk",
    type=click.IntRange(1),
    help="Prompt tokens a step.  [default: 2048 when idle, 512 while others decode]",
)
@click.option(
    "--enforce-eager",
    is_flag=True,
    expose_value=False,
    help="Use no CUDA graphs. Accepted as in vLLM; this engine always runs eagerly.",
)
@click.option(
    "--stall-ms",
    type=click.FloatRange(0, 1000),
    help="Stall the device this long every 1.5 s, to widen races.  [default: the defect's, or 0]",
)
@click.option(
    "--allow-gpu-fault",
    is_flag=True,
    help="When the guard refuses a slot, read unmapped GPU memory. Raises a real Xid 31.",
)
def serve(
    port: int,
    host: str,
    defects: tuple[str, ...],
    device: str,
    stall_ms: float | None,
    **settings: Any,
) -> None:
    """Run the embedded engine alone."""
    import torch

    from repro.engine.http.server import serve as run

    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    elif device == "cuda" and not torch.cuda.is_available():
        raise click.UsageError("torch sees no CUDA GPU here. Use --device cpu.")
    if stall_ms is None:
        stall_ms = max((DEFECTS[name].stall_ms for name in defects), default=0)
    torch.set_num_threads(1)
    try:
        config = EngineConfig(device=device, stall_ms=stall_ms, **settings)
    except ValueError as error:
        raise click.UsageError(str(error)) from error
    try:
        status = run(config, defects, host, port)
    except OSError as error:
        raise click.UsageError(f"Cannot serve on {host}:{port}: {error}") from error
    sys.stdout.flush()
    # The engine's threads may be in mid-step, and an orderly exit would tear torch down under them.
    os._exit(status)
