"""A run's throughput and latency percentiles: by workload and by concurrency, early and late."""

import math
from array import array
from typing import Any

import numpy as np
from msgspec import Struct

from repro.core.exchange import Exchange
from repro.core.objectives import LATENCIES

COLUMNS = ("began", "ended", "tokens", "workload", "concurrency", *LATENCIES)
# Past this many requests, only every other block of them is kept. A block keeps their overlaps.
MOST_REQUESTS, BLOCK = 256_000, 1000
LEAST_IN_A_HALF = 5
Table = np.ndarray[Any, np.dtype[np.void]]


class Percentiles(Struct):
    """In milliseconds."""

    p50: float
    p95: float
    p99: float


class Speed(Struct, kw_only=True):
    requests: int  # The completed requests that the percentiles are taken from.
    throughput: float  # The tokens generated in each second with one of the requests in flight.
    ttft: Percentiles | None  # It is None if no reply was streamed.
    tpot: Percentiles | None
    e2e: Percentiles | None


class Group(Speed, kw_only=True):
    name: str
    early: Speed | None = (
        None  # These are its requests in the first and the second half of the run.
    )
    late: Speed | None = None


class Latency(Struct, kw_only=True):
    overall: Group
    by_workload: list[Group]
    by_concurrency: list[Group]


def latencies_of(exchange: Exchange) -> tuple[float, float, float]:
    """Returns TTFT, TPOT and the end-to-end time in milliseconds, with NaN for what it lacks."""
    reply, times = exchange.reply, exchange.reply.chunk_ms
    if not exchange.is_subject or exchange.stalled:
        return math.nan, math.nan, math.nan
    streamed = bool(exchange.request.stream and times)
    # A reply in one chunk, or with several choices, does not show the pace of its tokens.
    paced = streamed and len(times) > 1 and reply.generated > 1 and not reply.other_choices
    return (
        times[0] if streamed else math.nan,
        (times[-1] - times[0]) / (reply.generated - 1) if paced else math.nan,
        1000 * (exchange.ended - exchange.began),
    )


class Timings:
    """The times of a run's requests, in bounded memory."""

    def __init__(self) -> None:
        self._values, self._seen, self._stride = array("d"), 0, 1
        self.workloads: dict[str, int] = {}

    def add(self, exchange: Exchange) -> None:
        if exchange.control or exchange.workload == "preflight":
            return
        block, self._seen = self._seen // BLOCK, self._seen + 1
        if block % self._stride:
            return
        workload = self.workloads.setdefault(exchange.workload, len(self.workloads))
        facts = exchange.began, exchange.ended, exchange.reply.generated, workload, exchange.company
        self._values.extend((*facts, *latencies_of(exchange)))
        if len(self._values) == MOST_REQUESTS * len(COLUMNS):
            blocks = np.array(self._values).reshape(-1, BLOCK * len(COLUMNS))
            self._values, self._stride = array("d", blocks[::2].tobytes()), 2 * self._stride

    @property
    def table(self) -> Table:
        return np.array(self._values).view([(name, "f8") for name in COLUMNS])

    def known(self, latency: str) -> Table:
        table = self.table
        rows: Table = table[~np.isnan(table[latency])]
        return rows


def _percentiles(values: np.ndarray[Any, Any]) -> Percentiles | None:
    known = values[~np.isnan(values)]
    return (
        Percentiles(*np.percentile(known, (50, 95, 99)).round(2).tolist()) if known.size else None
    )


def _busy_seconds(rows: Table) -> float:
    ordered = np.sort(rows, order="began")
    reached = np.maximum.accumulate(ordered["ended"])
    idle = (ordered["began"][1:] - reached[:-1]).clip(min=0).sum()
    return float(reached[-1] - ordered["began"][0] - idle)


def _completed(rows: Table) -> int:
    return int((~np.isnan(rows["e2e"])).sum())


def _figures(rows: Table) -> dict[str, Any]:
    throughput = round(float(rows["tokens"].sum()) / max(1e-3, _busy_seconds(rows)), 1)
    percentiles = {name: _percentiles(rows[name]) for name in LATENCIES}
    return {"requests": _completed(rows), "throughput": throughput, **percentiles}


def _level(power: int) -> str:
    high = 1 << power
    return f"{high // 2 + 1} to {high}" if high > 2 else str(high)


def summarise(timings: Timings) -> Latency | None:
    """Returns None if no request was completed."""
    if not _completed(table := timings.table):
        return None
    middle = (table["began"].min() + table["ended"].max()) / 2

    def group(name: str, rows: Table) -> Group:
        early, late = (
            Speed(**_figures(half)) if _completed(half) >= LEAST_IN_A_HALF else None
            for half in (rows[rows["ended"] < middle], rows[rows["ended"] >= middle])
        )
        return Group(name=name, early=early, late=late, **_figures(rows))

    def groups(parts: dict[str, Table]) -> list[Group]:
        return [group(name, rows) for name, rows in parts.items() if _completed(rows)]

    powers = np.ceil(np.log2(table["concurrency"])).astype(int)
    return Latency(
        overall=group("all", table),
        by_workload=groups(
            {n: table[table["workload"] == i] for n, i in timings.workloads.items()}
        ),
        by_concurrency=groups({_level(p): table[powers == p] for p in np.unique(powers).tolist()}),
    )
