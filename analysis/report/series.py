"""Collects the time series of a run in bounded memory."""

from array import array
from collections import defaultdict
from collections.abc import Callable
from operator import itemgetter
from statistics import fmean

import numpy as np

from repro.core.events import (
    Sample,
)
from repro.core.record import Ended, Item

Point = tuple[float, float]
MOST_POINTS, MOST_READINGS = 500, 50_000
MOST_STRETCHES, READINGS_A_STRETCH = 80, 10
DRAWN = {"in_flight", "running", "kv_usage", "utilisation", "memory_mib"}
LEAST_DRAFTS = 12  # An acceptance rate is only drawn over at least this many draft tokens.


def _peak(points: list[Point]) -> Point:
    return max(points, key=itemgetter(1))


def _mean(points: list[Point]) -> Point:
    return fmean(x for x, _ in points), fmean(y for _, y in points)


class Line:
    """A bounded list of points. When it is full, neighbours merge, by default into their peak."""

    def __init__(self, merge: Callable[[list[Point]], Point] = _peak) -> None:
        self._merge, self._each = merge, 1
        self._points: list[Point] = []
        self._pending: list[Point] = []

    def add(self, x: float, y: float) -> None:
        self._pending.append((x, y))
        if len(self._pending) < self._each:
            return
        self._points.append(self._merge(self._pending))
        self._pending = []
        if len(points := self._points) >= MOST_POINTS:
            self._points = [self._merge(points[at : at + 2]) for at in range(0, len(points), 2)]
            self._each *= 2

    @property
    def points(self) -> list[Point]:
        return self._points + ([self._merge(self._pending)] if self._pending else [])


class Band:
    """A bounded, even sample of readings, from which percentiles over time are taken."""

    def __init__(self) -> None:
        self._times, self._values = array("d"), array("d")
        self._seen, self._stride = 0, 1

    def add(self, t: float, value: float) -> None:
        self._seen += 1
        if self._seen % self._stride == 0:
            self._times.append(t)
            self._values.append(value)
        if len(self._times) >= MOST_READINGS:
            self._times, self._values = self._times[1::2], self._values[1::2]
            self._stride *= 2

    def percentiles(self, *wanted: float) -> list[list[Point]]:
        """Returns a line for each percentile, with a point for each stretch that has readings."""
        times, values = np.array(self._times), np.array(self._values)
        if not times.size:
            return []
        count = min(MOST_STRETCHES, 1 + times.size // READINGS_A_STRETCH)
        stretch = np.digitize(times, np.linspace(times.min(), times.max(), count + 1)[1:-1])
        parts = [stretch == number for number in np.unique(stretch)]
        return [
            [(float(times[part].mean()), float(np.percentile(values[part], p))) for part in parts]
            for p in wanted
        ]


class Series:
    """Everything that the charts draw, collected in one pass over the record."""

    def __init__(self, origin: float) -> None:
        self._origin = origin
        # The outer key is a sample's source and the value's name, and the inner one its device.
        self.readings = defaultdict[tuple[str, str], dict[str, Line]](lambda: defaultdict(Line))
        self.speed = {"traffic": Line(_mean), "metrics": Line(_mean)}
        self.acceptance = {"metrics": Line(_mean), "acceptance": Line(_mean)}
        self.first_token, self.token_gap, self.context = Band(), Band(), Band()
        self.context_by_tokens = Line()
        self._counted: dict[str, Point] = {}
        self._drafts: Point | None = None
        self._generated = 0

    def feed(self, item: Item) -> None:
        if isinstance(item, Ended):
            self._count(item)
        elif isinstance(item, Sample):
            self._read(item)

    def _read(self, sample: Sample) -> None:
        t, values, source = sample.t - self._origin, sample.values, sample.source
        for name in values.keys() & DRAWN:
            self.readings[source, name][sample.device].add(t, values[name])
        total = values.get("generated" if source == "traffic" else "generated_tokens")
        if source in self.speed and total is not None:
            then, before = self._counted.setdefault(source, (t, total))
            if t - then > 0.5:
                self.speed[source].add(t, max(0, total - before) / (t - then))
                self._counted[source] = t, total
        if source in self.acceptance and (share := self._accepted(sample)) is not None:
            self.acceptance[source].add(t, 100 * min(1, share))

    def _accepted(self, sample: Sample) -> float | None:
        values = sample.values
        if not {"accepted", "drafted"} <= values.keys():
            # An acceptance length includes the one token that needs no draft.
            length = values.get("accept_length", values.get("mean_length", 0))
            return 1 - 1 / length if length >= 1 else values.get("rate")
        now = values["accepted"], values["drafted"]
        if sample.source == "acceptance":  # A log line counts its own interval.
            return now[0] / now[1] if now[1] else None
        if self._drafts is None or now[1] < self._drafts[1]:
            self._drafts = now
        if (drafted := now[1] - self._drafts[1]) < LEAST_DRAFTS:
            return None
        accepted, self._drafts = now[0] - self._drafts[0], now
        return max(0, accepted) / drafted

    def _count(self, ended: Ended) -> None:
        t, reply = ended.t - self._origin, ended.reply
        self._generated += (generated := reply.generated)
        if reply.prompt_tokens:
            self.context.add(t, reply.prompt_tokens + generated)
            self.context_by_tokens.add(self._generated, reply.prompt_tokens + generated)
        if times := reply.chunk_ms:
            self.first_token.add(t, max(1, times[0]))
            if len(times) > 2 and times[-1] > times[0]:
                self.token_gap.add(t, (times[-1] - times[0]) / max(1, generated - 1))
