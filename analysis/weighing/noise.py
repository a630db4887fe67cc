"""A server's own rounding noise, and what stands out from it.

Each way of computing a reply is held against the noise of the other ways, so that a fault in one
cannot raise its own bar. The measure is the shift of the likeliest tokens' logprobs. Rounding
shifts them by about as much at any position, whereas its KL vanishes where the model is sure.
"""

from collections import deque
from dataclasses import dataclass
from enum import StrEnum
from statistics import fmean, median

from analysis.weighing.comparison import Position

KEPT = 240  # Comparisons of each way.
ENOUGH = 3  # To know a way's noise.
ROUNDING = 1.5  # A way whose usual peak is above this is broken, and calibrates nothing.
OUTLIER, DRIFT = 5, 3  # Times the noise: for one reply's peak, and for a way's usual mean.
# The least that counts, in nats: where another arithmetic path has shown how precise the server
# is, and where none has. 8-bit weights give peaks of about 0.5 and means of about 0.15.
PEAK_FLOOR = {True: 0.5, False: 2.5}
MEAN_FLOOR = {True: 0.35, False: 0.8}
OWN_NOISE = 0.3  # What one way may have by itself, on a server that is otherwise exact.
GENERATED_FLOOR = 0.08  # Hits on prompt text are so close a control that less will do.
DRIFTING_PROMPTS = 6


class Way(StrEnum):
    STEADY = "steady"  # The same request again under the same conditions.
    RERUN = "repeat"  # Against its first run, with no hit proven.
    BATCHED = "batch"
    DECODE = "decode"
    PROMPT_HIT = "cache"
    GENERATED_HIT = "generated"


CALIBRATORS = {
    Way.STEADY: (Way.BATCHED, Way.DECODE),
    Way.RERUN: (Way.STEADY, Way.BATCHED, Way.DECODE),
    Way.BATCHED: (Way.STEADY, Way.DECODE, Way.PROMPT_HIT),
    Way.DECODE: (Way.STEADY, Way.BATCHED, Way.PROMPT_HIT),
    Way.PROMPT_HIT: (Way.STEADY, Way.BATCHED, Way.DECODE),
    Way.GENERATED_HIT: (Way.STEADY, Way.BATCHED, Way.DECODE, Way.PROMPT_HIT),
}


@dataclass(frozen=True)
class Reading:
    """One comparison, without the positions whose top two tokens lie within the noise."""

    prompt: bytes
    peak: float
    mean: float
    kl: float
    agreement: float


def _upper(values: list[float]) -> float:
    return sorted(values)[(len(values) - 1) * 3 // 4]


class Noise:
    def __init__(self) -> None:
        self.readings = {way: deque[Reading](maxlen=KEPT) for way in Way}
        self.paths: set[Way] = set()  # The ways that are sure to have used other arithmetic.
        self.faulty: set[Way] = set()

    def read(self, way: Way, prompt: bytes, positions: list[Position]) -> Reading | None:
        tie = self._others(way, "mean")
        if not (kept := [position for position in positions if position.margin > tie]):
            return None
        kls, shifts, _, agreements = zip(*kept, strict=True)
        return Reading(prompt, max(shifts), fmean(shifts), fmean(kls), fmean(agreements))

    @property
    def repeatable(self) -> bool | None:
        """Whether the server agrees with itself at all. None until that has been tried."""
        steady = self.readings[Way.STEADY]
        return _upper([r.peak for r in steady]) <= ROUNDING if len(steady) >= 2 else None

    def rounding(self, way: Way) -> float:
        """The usual peak of the other ways."""
        return self._others(way, "peak")

    def level(self, way: Way) -> float:
        """The peak that rounding alone is taken to reach."""
        others, peaks = self.rounding(way), sorted(r.peak for r in self.readings[way])
        if not self._calibrates(way):
            return others
        if not self._is_calibrated(way):
            return max(others, median(peaks))
        # A way that is often off must not pass for a noisy one.
        return max(others, min(peaks[len(peaks) // 4], max(OWN_NOISE, DRIFT * others)))

    def limit(self, way: Way) -> float:
        return max(PEAK_FLOOR[self._is_calibrated(way)], OUTLIER * self.level(way))

    def outliers(self, way: Way) -> list[Reading]:
        """Replies far beyond the noise, once there are too many to be the tail of it."""
        limit = self.limit(way)
        found = [reading for reading in self.readings[way] if reading.peak > limit]
        # Where there is next to no noise, there is no tail either.
        precise = (
            self._is_calibrated(way)
            and self.rounding(way) < 0.02
            and len(self.readings[way]) >= ENOUGH
        )

        def weight(peak: float) -> float:
            if precise:
                return 1 if peak > 3 * limit else 0.5
            return 0.5 if peak > 2 * limit else 0.25

        weights = {r.prompt: weight(r.peak) for r in sorted(found, key=lambda r: r.peak)}
        return found if sum(weights.values()) >= 1 else []

    def drift_limit(self, way: Way) -> float:
        floor = MEAN_FLOOR[self._is_calibrated(way)]
        if (
            way is Way.GENERATED_HIT
            and self._is_calibrated(way)
            and self._calibrates(Way.PROMPT_HIT)
        ):
            floor = GENERATED_FLOOR
        return max(floor, DRIFT * self._others(way, "mean"))

    def drifts(self, way: Way) -> bool:
        """Whether most prompts are moved by more than the noise, though perhaps none by much."""
        by_prompt = {reading.prompt: reading.mean for reading in self.readings[way]}
        enough = way is not Way.STEADY and len(by_prompt) >= DRIFTING_PROMPTS
        return enough and median(by_prompt.values()) > self.drift_limit(way)

    def _usual(self, way: Way) -> float:
        return median(reading.peak for reading in self.readings[way])

    def _calibrates(self, way: Way) -> bool:
        least = 2 if way is Way.STEADY else ENOUGH
        sound = way not in self.faulty or way is Way.STEADY
        return sound and len(self.readings[way]) >= least and self._usual(way) <= ROUNDING

    def _others(self, way: Way, measure: str) -> float:
        levels = [0.0]
        for other in filter(self._calibrates, CALIBRATORS[way]):
            sane = [r for r in self.readings[other] if r.peak <= 2 * ROUNDING]
            levels.append(_upper([getattr(reading, measure) for reading in sane]))
        return max(levels)

    def _is_calibrated(self, way: Way) -> bool:
        """Decode against prefill always changes the kernels; a batch or a hit may not."""
        needed = (Way.BATCHED, Way.PROMPT_HIT) if way is Way.DECODE else (Way.DECODE,)
        return all(other in self.paths and self._calibrates(other) for other in needed)
