"""Tokens a second of the embedded engine and of a vLLM that serves the same model on the same GPU.

Usage: python -m benchmarks.against_vllm MODEL URL [ENGINE FLAGS]
Start vLLM first, in bf16, with as many draft tokens as the engine gets.
"""

import statistics
import sys
from pathlib import Path

import uvloop

from benchmarks.client import serving
from benchmarks.serving import acceptance, first_logprobs, http_rate, make_prompts
from benchmarks.targets import Targets

STREAMS, ROUNDS = (1, 8, 32), 3
FLAGS = ["--dtype", "bfloat16", "--max-num-seqs", 32, "--max-model-len", 8192]
# On random weights two correct bf16 kernels are about 0.1 apart, and wrong logits are over 2.
TOLERANCE = 0.35


def check(urls: dict[str, str], batch: list[list[int]]) -> None:
    """Both must give the same logprobs, up to the first token on which their replies differ."""
    ours, theirs = (uvloop.run(first_logprobs(url, batch)) for url in urls.values())
    gaps = []
    for one, other in zip(ours, theirs, strict=True):
        for (token, logprob), (their_token, their_logprob) in zip(one, other, strict=True):
            gaps.append((logprob - their_logprob) ** 2)
            if token != their_token:
                break
    error = statistics.fmean(gaps) ** 0.5
    print(f"The logprobs of {len(gaps)} tokens differ by {error:.2g}.")
    if not error < TOLERANCE:
        sys.exit("The two servers do not compute the same model.")


def main(model: str, url: str, *flags: str) -> int:
    targets, batch = Targets(), make_prompts(Path(model))
    with serving("--model", model, *FLAGS, *flags) as server:
        urls = {"ours": server.wait_for_url(), "vLLM": url}
        check(urls, batch[: max(STREAMS)])
        for streams in STREAMS:
            rates: dict[str, list[float]] = {name: [] for name in urls}
            for turn in range(ROUNDS):
                for name, each in urls.items():
                    label = f"{streams} {turn}"
                    rates[name].append(uvloop.run(http_rate(each, batch[:streams], label)))
            ours, theirs = map(statistics.median, rates.values())
            print(f"  {streams} at once: ours {ours:,.0f} tokens/s, vLLM {theirs:,.0f}")
            targets.ratio("to vLLM", ours / theirs, 1)
        for name, each in urls.items():
            print(f"  {name}{uvloop.run(acceptance(each)) or ', no drafts'}")
    return targets.status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
