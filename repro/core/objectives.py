"""A service level objective, as `--slo` takes it: `ttft:p99<2s`."""

import re
from typing import NamedTuple

LATENCIES = {"ttft": "TTFT", "tpot": "TPOT", "e2e": "end-to-end time"}
_MS = {"ms": 1, "s": 1000, "m": 60_000}
_NUMBER = r"(\d{1,9}(?:\.\d{1,9})?|\.\d{1,9})"
_FORM = re.compile(rf"({'|'.join(LATENCIES)}):p{_NUMBER}<=?{_NUMBER}(ms|s|m)", re.A)


class Objective(NamedTuple):
    text: str
    latency: str
    percentile: float
    limit_ms: float


def parse(text: str) -> Objective:
    text = "".join(text.lower().split())
    if not (match := _FORM.fullmatch(text)):
        raise ValueError(
            "write ttft, tpot or e2e, a percentile and a time with its unit, such as "
            "'ttft:p99<2s' or 'tpot:p95<50ms'. A shell needs the quotes"
        )
    objective = Objective(text, match[1], float(match[2]), float(match[3]) * _MS[match[4]])
    if not (0 < objective.percentile <= 100 and objective.limit_ms):
        raise ValueError("give a percentile above 0 and up to 100, and a time above zero")
    return objective
