"""Phrases that the terminal and the report share."""

import re
from typing import Any

from analysis.exposure import Exposure
from analysis.placement import Boundary
from monitors.lines import ESCAPES

# Controls, and the marks that reorder text on a screen.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
LABELS = {
    "async_scheduling": "async scheduling",
    "prefix_caching": "prefix cache",
    "speculative_tokens": "draft tokens",
    "cuda_graphs": "CUDA graphs",
    "block_size": "cache block",
    "max_context": "context limit",
    "max_sequences": "batch limit",
    "cache_tokens": "KV cache, in tokens",
    "prompt_cache_mib": "prompt cache, in MiB",
}


def printable(text: str) -> str:
    return _UNPRINTABLE.sub("\ufffd", ESCAPES.sub("", text))


def label(name: str) -> str:
    return LABELS.get(name, name.replace("_", " "))


def setting(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "unknown", True: "on", False: "off"}[value]
    return f"{value:,}" if isinstance(value, int) else str(value)


def boundary(found: Boundary) -> str:
    side = (
        "at"
        if not found.offset
        else f"{abs(found.offset):,} {'past' if found.offset > 0 else 'short of'}"
    )
    return f"{side} {found.at:,} ({found.name})"


def accuracy(exposure: Exposure) -> str | None:
    right, scored = exposure.answers_right, exposure.answers_scored
    return f"{right:,} of {scored:,} answers were right ({right / scored:.1%})." if scored else None


def ruled_out(exposure: Exposure) -> str | None:
    if not exposure.rules_out_one_in_tokens:
        return None
    return (
        "At 95% confidence this rules out a fault that strikes such traffic more often than "
        f"once in {exposure.rules_out_one_in_tokens:,} tokens or "
        f"{exposure.rules_out_one_in_requests:,} requests. A rarer one could have been missed."
    )
