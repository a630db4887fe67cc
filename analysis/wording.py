"""Phrases that the terminal and the report share."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from repro.analysis.checks.base import Severity
from repro.analysis.checks.registry import kind_of
from repro.analysis.exposure import Exposure
from repro.analysis.faults.incidents import matches
from repro.analysis.faults.listing import Fault
from repro.analysis.faults.location import Boundary
from repro.core.record import RunInfo
from repro.monitors.logs.lines import ESCAPES
from repro.servers import named
from repro.servers.embedded import DIALECT as EMBEDDED

# Controls, and the marks that reorder text on a screen.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
CAUSE_CHARS, SHOWN_FIELDS = 60, 6
USUAL_FIELDS = ("temperature", "seed", "max_tokens", "stream_options", "timings_per_token")
LABELS = {
    "async_scheduling": "async scheduling",
    "prefix_caching": "prefix cache",
    "speculative_tokens": "draft tokens",
    "cuda_graphs": "CUDA graphs",
    "block_size": "cache block",
    "decode_cache_block": "cache block in a reply",
    "kv_cache_dtype": "KV cache dtype",
    "max_context": "context limit",
    "max_sequences": "batch limit",
    "cache_tokens": "KV cache, in tokens",
    "prompt_cache_mib": "prompt cache, in MiB",
    "memory_gib": "memory, in GiB",
    "gpus": "GPUs",
    "reasons_first": "reasoning before the answer",
}
FEATURES = {
    "async_scheduling": "async scheduling",
    "prefix_caching": "the prefix cache",
    "speculative_tokens": "speculative decoding",
    "cuda_graphs": "CUDA graph capture",
}


def server_name(info: RunInfo) -> str:
    """It is empty if the server is not known, or may only imitate a known one's metrics."""
    options, dialect = info.options, named(str(info.server.get("dialect")))
    name, version = dialect.title, info.server.get("version")
    owner = info.profile and info.profile.owner
    by_default = info.command != "watch" and not (options.launch or options.url)
    if by_default or re.search(EMBEDDED.program, options.launch or ""):
        name = "repro's embedded engine"
    elif owner and dialect.owned_by not in ("", owner) and not dialect.front_page:
        name = ""
    return f"{name} {version}" if name and version else name


def introduction(info: RunInfo) -> str:
    model = info.server.get("model") or (info.profile and info.profile.model)
    name = server_name(info) or (
        "A server" if info.command == "watch" else "An OpenAI-compatible server"
    )
    return f"{name}, serving {model}" if model else name


def failing_request(fault: Fault) -> str:
    """It is empty if no one request showed the fault."""
    at, kind = fault.location, kind_of(fault.kind)
    if not (request := at.subject) or kind.seen_late or fault.kind == "slo":
        return ""
    lead = f"Request {request.id} showed it"
    if kind.severity is Severity.FATAL:
        among = f"the longest of {len(at.in_flight)}" if at.in_flight[1:] else "alone"
        lead = f"Request {request.id} was {among} in flight"
    fields = [f"`{name}`" for name in request.fields if name not in USUAL_FIELDS]
    size = f"{'about ' * request.estimated}{counted(request.prompt_tokens, 'prompt token')}"
    words = f"{lead}: `{request.route or 'a request'}` from `{request.workload}`, with "
    words += f"{joined([size, *fields[:SHOWN_FIELDS]])}."
    if request.error and request.error[:40] not in fault.summary:
        status = f"HTTP {request.status}, " if (request.status or 0) > 200 else ""
        words += f" It ended with {status}“{' '.join(request.error.replace('`', '').split())}”."
    return words


def happened(kind: str) -> str:
    return kind_of(kind).happened


def with_code(sentence: str) -> list[tuple[str, bool]]:
    """Its parts, each with whether backticks marked it as code."""
    parts = re.split(r"`([^`]+)`", sentence)
    return [(part, bool(at % 2)) for at, part in enumerate(parts) if part]


def printable(text: str) -> str:
    return _UNPRINTABLE.sub("\ufffd", ESCAPES.sub("", text))


def label(name: str) -> str:
    return LABELS.get(name, name.replace("_", " "))


def setting(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "unknown", True: "on", False: "off"}[value]
    return f"{value:,}" if isinstance(value, int) else str(value)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def joined(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def between(numbers: Sequence[float]) -> str:
    low, high = f"{min(numbers):,.0f}", f"{max(numbers):,.0f}"
    return low if low == high else f"{low} to {high}"


def p_value(p: float) -> str:
    return f"{p:.2g}" if p >= 1e-12 else "1e-12 or less"


def fault_name(patterns: Sequence[str], among: Iterable[str] = ()) -> str:
    """To follow "the". It names the cause too, if another of the signatures has that kind."""
    kinds = {pattern.partition(":")[0] for pattern in patterns}
    kind = kinds.pop() if len(kinds) == 1 else "fault"
    name = kind_of(kind).noun or kind.replace("_", " ")
    if len(patterns) == 1 and any(matches(s, [kind]) and not matches(s, patterns) for s in among):
        cause = patterns[0].partition(":")[2]
        return f"`{cause[:CAUSE_CHARS]}{'…' * (len(cause) > CAUSE_CHARS)}` {name}"
    return name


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
