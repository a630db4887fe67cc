"""Tokens a second through HTTP against transformers' `generate`, and what each feature pays.

`python -m benchmarks.serving cpu|cuda [bundled] [0.8B]`
"""

import asyncio
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from random import Random
from typing import Any

import torch
import uvloop
from transformers import AutoModelForCausalLM

from benchmarks import random_checkpoint
from benchmarks.client import complete, metrics, serving, session, token_ids
from benchmarks.targets import Targets
from repro.engine.config import CHECKPOINT
from repro.engine.tokenizer import Tokenizer
from repro.workloads.text import prompts
from repro.workloads.text.templates import fill, filler

STREAMS, PROMPT_TOKENS, REPLY_TOKENS = 64, 64, 256
GAIN = 1.05  # A smaller speed-up than this could be noise.
LEAST_SECONDS = 1.5  # In one measurement, the batch is sent again until this has passed.
CHECKED_ROWS, CHECKED_TOKENS = 4, 32
# This bounds the root mean square error of a logprob. On random weights transformers' bf16 is 0.1
# from its own fp32, and a token sampled from wrong logits is over 2 off.
TOLERANCE = {torch.float32: 2e-3, torch.bfloat16: 0.25}
SMALL = ["--max-num-seqs", STREAMS, "--max-model-len", 4096, "--num-gpu-blocks-override", 2048]
NO_DRAFTS = ["--speculative-tokens", "0"]
ARMS = {"drafts on": [], "drafts off": NO_DRAFTS}
ASYNC_OFF = "drafts on, async off"
GPU_ARMS = {
    "drafts on, no replay window": ["--replay-window", "0"],
    ASYNC_OFF: ["--no-async-scheduling"],
    "drafts on, eager": ["--enforce-eager"],
}


def make_prompts(folder: Path) -> list[list[int]]:
    """Requests for long documents, cut to one length so that transformers pads nothing."""
    rng, tokenizer = Random(0), Tokenizer(folder)

    def prompt() -> list[int]:
        text = f"{filler(rng, 600)}\n\n{fill(rng.choice(prompts.WRITE_UPS), rng)}"
        rendered = tokenizer.template.render([{"role": "user", "content": text}])
        tokens = tokenizer.encode(rendered)
        return tokens[:3] + tokens[3 - PROMPT_TOKENS :]

    return [prompt() for _ in range(STREAMS)]


def generate_rate(model: Any, batch: list[list[int]], tokens: int) -> float:
    given, started = torch.tensor(batch, device=model.device), time.perf_counter()
    replies = model.generate(
        given, attention_mask=torch.ones_like(given), max_new_tokens=tokens, do_sample=False
    )[:, PROMPT_TOKENS:].cpu()
    return float(replies.numel() / (time.perf_counter() - started))


async def http_rate(url: str, batch: list[list[int]], label: str) -> float:
    """Prefill counts, as it does for transformers, and a new salt keeps it from the cache."""

    async def stream(number: int) -> int:
        options = {"ignore_eos": True, "cache_salt": f"{label} {number} {tokens}"}
        reply = await complete(client, url, batch[number], max_tokens=REPLY_TOKENS, **options)
        return len(token_ids(reply))

    async with session() as client:
        tokens, started = 0, time.perf_counter()
        while time.perf_counter() < started + LEAST_SECONDS:
            tokens += sum(await asyncio.gather(*map(stream, range(len(batch)))))
        return tokens / (time.perf_counter() - started)


async def first_logprobs(url: str, batch: list[list[int]]) -> list[list[tuple[int, float]]]:
    """Returns the first tokens of each greedy reply, with their logprobs."""
    async with session() as client:
        options = {"max_tokens": CHECKED_TOKENS, "logprobs": 0, "ignore_eos": True}
        replies = await asyncio.gather(*(complete(client, url, p, **options) for p in batch))
    logprobs = (
        [p for c in r if c["logprobs"] for p in c["logprobs"]["token_logprobs"]] for r in replies
    )
    return [
        list(zip(token_ids(r), ps, strict=True)) for r, ps in zip(replies, logprobs, strict=True)
    ]


async def check(url: str, model: Any, batch: list[list[int]]) -> None:
    """In a full batch, each greedy token and its logprob must be the ones transformers gives."""
    replies = (await first_logprobs(url, batch))[-CHECKED_ROWS:]
    pairs = zip(batch[-CHECKED_ROWS:], replies, strict=True)
    rows = [[*prompt, *(token for token, _ in reply)] for prompt, reply in pairs]
    ours = torch.tensor([[logprob for _, logprob in reply] for reply in replies])
    given = torch.tensor(rows, device=model.device)
    theirs = model(given).logits[:, PROMPT_TOKENS - 1 : -1].float().log_softmax(-1)
    drawn = theirs.gather(2, given[:, PROMPT_TOKENS:, None])[..., 0]
    misses = (drawn.cpu() - ours, theirs.max(-1).values - drawn)
    error = max(float(miss.square().mean().sqrt()) for miss in misses)
    if not error < TOLERANCE[model.dtype]:
        sys.exit(f"The logprobs differ from transformers' by {error:.2g}.")


async def acceptance(url: str) -> str:
    async with session() as client:
        found = await metrics(client, url)
    drafted = found.get("spec_decode_num_draft_tokens_total")
    return (
        f", {found['spec_decode_num_accepted_tokens_total'] / drafted:.0%} accepted"
        if drafted
        else ""
    )


def measure(folder: Path, device: str, arms: dict[str, list[str]]) -> dict[str, float]:
    """All arms are up at once and take turns, so that a slow minute is slow for all."""
    with ExitStack() as stack, torch.inference_mode():
        flags = ["--model", folder, "--device", device, *SMALL]
        # The engine gets as many threads as transformers has.
        flags += ["--threads", torch.get_num_threads()]
        servers = {name: stack.enter_context(serving(*flags, *more)) for name, more in arms.items()}
        model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
        model.to(device).generation_config.eos_token_id = None
        batch = make_prompts(folder)
        generate_rate(model, batch, 4)
        urls = {name: server.wait_for_url() for name, server in servers.items()}
        for url in urls.values():
            uvloop.run(check(url, model, batch))
        rates: dict[str, list[float]] = {name: [] for name in ("transformers", *arms)}
        for turn in range(7 if folder == CHECKPOINT else 3):
            rates["transformers"].append(generate_rate(model, batch, REPLY_TOKENS))
            for name, url in urls.items():
                rates[name].append(uvloop.run(http_rate(url, batch, str(turn))))
        for name, found in rates.items():
            accepted = uvloop.run(acceptance(urls[name])) if name in urls else ""
            spread = f"{min(found):,.0f} to {max(found):,.0f}"
            print(f"  {name}: {statistics.median(found):,.0f} tokens/s ({spread}){accepted}")
    return {name: statistics.median(found) for name, found in rates.items()}


def compare(name: str, folder: Path, device: str, targets: Targets) -> None:
    print(f"{name} on {device}, {STREAMS} streams", flush=True)
    rates = measure(folder, device, ARMS if device == "cpu" else ARMS | GPU_ARMS)
    for arm in ARMS:
        least = 1 if device == "cpu" else 5
        targets.ratio(f"{arm}, to transformers", rates[arm] / rates["transformers"], least)
    if device == "cpu":
        return
    # The bundled model has no device time for async scheduling to hide, and random weights accept
    # no draft.
    own = {"drafts": "drafts off"} if folder == CHECKPOINT else {"async scheduling": ASYNC_OFF}
    for feature, arm in (own | {"CUDA graphs": "drafts on, eager"}).items():
        targets.ratio(f"the gain from {feature}", rates["drafts on"] / rates[arm], GAIN)
    with serving("--model", folder, "--device", device) as server:
        server.wait_for_url()
        seconds = time.monotonic() - server.started
    targets.require(f"ready in {seconds:.1f} s, target 15 s", seconds <= 15)


def main(device: str, *models: str) -> int:
    targets = Targets()
    models = models or (("bundled",) if device == "cpu" else ("bundled", "0.8B"))
    if "bundled" in models:
        compare("The bundled model", CHECKPOINT, device, targets)
    if "0.8B" in models:
        with tempfile.TemporaryDirectory() as folder:
            random_checkpoint.write(Path(folder), device)
            compare("The 0.8B shape", Path(folder), device, targets)
    return targets.status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
