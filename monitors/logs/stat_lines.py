"""Load and draft acceptance from an engine's periodic log lines. Rates come out as fractions."""

import re

# A decimal comma too: llama.cpp prints in the user's locale.
_NUMBER = r"(?<![\d.])(\d{1,15}(?:[.,]\d{1,15})?)"
LONGEST_LINE = 2000


def _fields(*entries: tuple[str, str]) -> list[tuple[str, re.Pattern[str]]]:
    return [(name, re.compile(pattern.replace("#N", _NUMBER))) for name, pattern in entries]


_HINT = re.compile(r"throughput|eval time|[Aa]ccept|#running-req|hit rate")
_LOAD = _fields(
    ("prompt_tps", r"(?:Avg prompt throughput|input throughput \(token/s\)): #N"),
    ("generation_tps", r"(?:Avg generation throughput|gen throughput \(token/s\)): #N"),
    ("running", r"(?:Running|#running-req): #N"),
    ("waiting", r"(?:Waiting|Pending|#queue-req): #N"),
    ("kv_usage", r"KV cache usage: #N%|token usage: #N"),
    ("prefix_hit_rate", r"Prefix cache hit rate: (?:GPU: )?#N%"),
    ("new_tokens", r"#new-token: #N"),
    ("cached_tokens", r"#cached-token: #N"),
    ("prompt_tokens", r"prompt eval time =.*?/ *#N tokens"),
    ("prompt_tps", r"prompt eval time =.*?#N tokens per second"),
    ("generated_tokens", r"(?<!prompt )eval time =.*?/ *#N (?:tokens|runs)"),
    ("generation_tps", r"(?<!prompt )eval time =.*?#N tokens per second"),
)
_ACCEPTANCE = _fields(
    ("mean_length", r"(?:Mean acceptance length:|accept len:|mean len =) *#N"),
    ("accepted", r"Accepted: #N tokens|#N accepted /|Number of accepted tokens: #N"),
    ("drafted", r"Drafted: #N tokens|/ *#N generated\)|Number of draft tokens: #N"),
    ("rate", r"Draft acceptance rate: #N%?|accept rate: #N|draft acceptance(?: rate)? = #N"),
)
_PER_POSITION = re.compile(r"Per-position acceptance rate: ((?:\d\.\d+(?:, )?)+)")


def _read(fields: list[tuple[str, re.Pattern[str]]], message: str) -> dict[str, float]:
    values = {}
    for name, pattern in fields if len(message) < LONGEST_LINE and _HINT.search(message) else ():
        if match := pattern.search(message):
            value = float(match[match.lastindex or 1].replace(",", "."))
            values[name] = round(value / 100, 6) if match[0].endswith("%") else value
    return values


def load(message: str) -> dict[str, float]:
    return _read(_LOAD, message)


def acceptance(message: str) -> dict[str, float]:
    """Each draft position's rate, where given, is `position_1`, `position_2` and so on."""
    values = _read(_ACCEPTANCE, message)
    if values and (match := _PER_POSITION.search(message)):
        rates = match[1].rstrip(", ").split(", ")
        values |= {f"position_{n}": float(rate) for n, rate in enumerate(rates, 1)}
    return values
