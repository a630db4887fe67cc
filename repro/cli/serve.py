"""`repro serve`: the one command that imports the engine."""

import math
import os
import secrets
import sys
import textwrap
from pathlib import Path
from typing import Any

import click

from repro.engine.config import (
    BLOCK_SIZE,
    CHECKPOINT,
    GPU_REPLAY_WINDOW,
    INJECTION_POINTS,
    MAX_REPLAY_WINDOW,
    MAX_SPECULATIVE_TOKENS,
    EngineConfig,
)
from repro.engine.defects.catalogue import DEFECTS


def _list_defects(context: click.Context, _: click.Parameter, asked: bool) -> None:
    if not asked:
        return
    for name, defect in DEFECTS.items():
        click.secho(f"{name} †" if defect.invented else name, bold=True)
        effect = f"Needs {defect.needs}. Shows as {' or '.join(defect.shows_as)}."
        if defect.flags:
            effect += f" Try: {' '.join(defect.flags)}"
        for text in filter(None, (defect.mechanism, defect.invented, effect)):
            lines = textwrap.wrap(text, 76, break_on_hyphens=False)
            click.echo("\n".join(f"    {line}" for line in lines))
    click.echo("\n† The mechanism is our own: we built it backwards from a reported symptom.")
    context.exit()


def _injections(
    _: click.Context, __: click.Parameter, values: tuple[str, ...]
) -> tuple[tuple[str, float], ...]:
    found = []
    for value in values:
        point, _colon, rate = value.partition(":")
        try:
            if point not in INJECTION_POINTS or not 0 <= float(rate) <= 1:
                raise ValueError(value)
        except ValueError:
            raise click.BadParameter(
                f"{value!r} is not POINT:RATE. POINT is one of {', '.join(INJECTION_POINTS)}, "
                "and RATE is from 0 to 1, as in draw:0.01."
            ) from None
        found.append((point, float(rate)))
    return tuple(found)


def _host(_: click.Context, __: click.Parameter, host: str) -> str:
    """Refuses an empty host, as an unset variable gives, which would listen on every interface."""
    try:
        if host.encode("idna"):
            return host
    except UnicodeError:
        pass
    raise click.BadParameter(f"{host!r} is not an address or a host name, such as 127.0.0.1.")


@click.command(context_settings={"show_default": True})
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="0 takes a free one.")
@click.option(
    "--host",
    default="127.0.0.1",
    callback=_host,
    help="The address to listen on. The server asks for no API key.",
)
@click.option(
    "--model",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A dense Qwen3.5 checkpoint folder.  [default: the bundled model]",
)
@click.option(
    "--served-model-name", help=f"[default: {EngineConfig.served_model_name}, or the folder's name]"
)
@click.option("--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto")
@click.option(
    "--dtype",
    type=click.Choice(["auto", "float32", "bfloat16"]),
    default="auto",
    help="Of weights and KV. auto is the checkpoint's on a GPU, and float32 on a CPU.",
)
@click.option(
    "--threads",
    type=click.IntRange(1, 256),
    help="Threads that compute, on a CPU.  [default: half of the cores, up to 8]",
)
@click.option(
    "--async-scheduling/--no-async-scheduling",
    default=True,
    help="Prepare the next step while this one runs.",
)
@click.option("--enable-prefix-caching/--no-enable-prefix-caching", "prefix_caching", default=True)
@click.option("--enforce-eager", is_flag=True, help="Use no CUDA graphs.")
@click.option(
    "--speculative-tokens",
    type=click.IntRange(0, MAX_SPECULATIVE_TOKENS),
    help="Draft tokens per step; 0 turns speculative decoding off.  "
    f"[default: {EngineConfig.speculative_tokens} if the model has a draft head]",
)
@click.option(
    "--replay-window",
    type=click.IntRange(0, MAX_REPLAY_WINDOW),
    help="Write the recurrent state once in this many tokens; 0 writes it for each.  "
    f"[default: {GPU_REPLAY_WINDOW} on a GPU, 0 on a CPU]",
)
@click.option(
    "--max-model-len",
    type=click.IntRange(2 * BLOCK_SIZE),
    help=f"[default: the model's, up to {EngineConfig.max_model_len}]",
)
@click.option(
    "--max-num-seqs",
    type=click.IntRange(1, 4096),
    help=f"[default: {EngineConfig.max_num_seqs}, or what fits]",
)
@click.option(
    "--num-gpu-blocks-override",
    "num_blocks",
    type=click.IntRange(2),
    help=f"KV cache size, in blocks of {BLOCK_SIZE} tokens.  "
    f"[default: {EngineConfig.num_blocks}, or what fits]",
)
@click.option(
    "--prefill-chunk",
    type=click.IntRange(1),
    help="Prompt tokens a step.  [default: 2048 when idle, 512 while others decode]",
)
@click.option(
    "--defect",
    "defects",
    type=click.Choice(list(DEFECTS)),
    metavar="NAME",
    multiple=True,
    help="Plant a known defect. May be repeated.",
)
@click.option(
    "--list-defects",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_list_defects,
    help="Print each defect with its mechanism, and exit.",
)
@click.option(
    "--inject",
    metavar="POINT:RATE",
    multiple=True,
    callback=_injections,
    help=f"Fail this share of one part of a step: {', '.join(INJECTION_POINTS)}. May be repeated.",
)
@click.option(
    "--numeric-noise",
    is_flag=True,
    help="Harmless logit noise that differs by boot and by batch shape.",
)
@click.option("--cache-drift", is_flag=True, help="Harmless logit drift after a cache hit.")
@click.option(
    "--seed",
    type=click.IntRange(0, 2**63 - 1),
    help="Of injected failures and numeric noise.  [default: new at each boot]",
)
@click.option(
    "--stall-ms",
    type=click.FloatRange(0, 1000),
    help="Stall the device this long now and then, to widen races.  [default: the defect's, or 0]",
)
@click.option(
    "--allow-gpu-fault",
    is_flag=True,
    help="When the guard refuses a slot, read unmapped GPU memory. Raises a real Xid 31.",
)
def serve(
    port: int,
    host: str,
    model: Path | None,
    device: str,
    defects: tuple[str, ...],
    **settings: Any,
) -> None:
    """Run the embedded engine alone."""
    from repro.core.options import NO_ENGINE, engine_is_installed

    if not engine_is_installed():
        raise click.UsageError(NO_ENGINE)
    import torch

    from repro.engine.http.server import serve as run
    from repro.engine.model_config import CheckpointError
    from repro.engine.sizing import configure

    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    elif device == "cuda" and not torch.cuda.is_available():
        raise click.UsageError("torch sees no CUDA GPU here. Use --device cpu.")
    controls = [c for c in ("numeric-noise", "cache-drift") if settings.pop(c.replace("-", "_"))]
    if settings["dtype"] == "auto":
        settings["dtype"] = None
    if settings["seed"] is None:
        settings["seed"] = secrets.randbits(32)
    if settings["replay_window"] is None:
        settings["replay_window"] = next(
            filter(None, (DEFECTS[n].replay_window for n in defects)), None
        )
    if settings["stall_ms"] is None:
        settings["stall_ms"] = max((DEFECTS[name].stall_ms for name in defects), default=0)
    elif math.isnan(settings["stall_ms"]):
        raise click.UsageError("--stall-ms must be a number from 0 to 1000.")
    torch.set_num_threads(1)
    try:
        config = configure(model or CHECKPOINT, device, **settings)
    except ValueError as error:
        raise click.UsageError(str(error)) from error
    try:
        status = run(config, (*defects, *controls), host, port)
    except CheckpointError as error:
        raise click.UsageError(str(error)) from error
    except OSError as error:
        raise click.UsageError(f"Cannot serve on {host}:{port}: {error}") from error
    sys.stdout.flush()
    # The engine's threads may be in mid-step, and an orderly exit would tear torch down under them.
    os._exit(status)
