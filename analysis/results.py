"""The parts of `summary.json` that hold the results of correlations and experiments.

They are plain data, so that a run's summary and page can show them without importing the code in
`repro.experiments` that computes them.
"""

from dataclasses import dataclass
from statistics import median
from typing import Literal

from msgspec import Struct

from repro.analysis.figures import ALONE, TRAFFIC
from repro.analysis.wording import FEATURES, counted, fault_name, joined
from repro.core.record import FORMAT


class SummaryHeader(Struct, kw_only=True):
    """The fields with which the `summary.json` of a run and that of an experiment both begin."""

    format: int = FORMAT
    verdict: str
    sentence: str
    requests: int
    generated_tokens: int


class Factor(Struct, kw_only=True):
    """One thing that a fault may depend on, such as concurrency, and the test of it."""

    name: str
    condition: str  # The condition under which the faults were most concentrated, in words.
    value: float | str | None = None  # The threshold, residue, workload or setting.
    faults: int  # The number of faults that met the condition.
    of: int  # The number of faults for which the factor is known.
    exposure: float  # The condition's share of tokens, requests or time, whichever is largest.
    rate_ratio: float  # The fault rate under the condition, divided by the rate outside it.
    p_value: float  # It is corrected for the number of factors and thresholds tried.
    named: bool = False
    confounded_with: list[str] = []


def rate_ratio(inside: int, faults: int, share: float) -> float:
    """Returns the fault rate in a `share` of the exposure, divided by the rate in the rest.

    With no fault in the rest, half of one is assumed, so that the ratio is finite.
    """
    return inside * (1 - share) / (max(0.5, faults - inside) * share)


class Correlation(Struct, kw_only=True):
    """What one fault depends on."""

    fault: str
    faults: int  # Only occurrences that are independent of each other count.
    sentence: str
    named: list[str] = []  # It is empty if the data cannot tell.
    next_run: str | None = None  # A command that would decide, or separate confounded factors.
    positions: tuple[int, int] | None = None  # The faults' lowest and highest context position.
    factors: list[Factor] = []  # Every factor that varied is listed.


@dataclass(frozen=True)
class MetricRule:
    """How one metric is shown and compared."""

    label: str
    unit: str  # "%" marks a share, which is compared by difference and not by ratio.
    higher_is_worse: bool
    least: float  # A smaller ratio or difference is never reported.
    assumed: float = 0  # The standard deviation of its logarithm that is assumed if boots are few.
    offset: float = 0  # The metric's resolution, which is added before the logarithm.


# These are judgements, not measurements. Each `least` is the smallest change that seems worth a
# user's attention, and each `assumed` is meant to be wider than most servers' spread.
RULES = {
    "throughput": MetricRule("throughput", "tokens/s", False, 1.05, 0.2),
    "ttft": MetricRule("TTFT", "ms", True, 1.1, 0.3, 5),
    "stall": MetricRule("p95 gap between tokens beside a long prompt", "ms", True, 1.2, 0.3, 5),
    "acceptance": MetricRule("acceptance length", "tokens", False, 1.03, 0.1),
    "empty": MetricRule("empty replies", "%", True, 0.01),
    "kl": MetricRule("KL after a cache hit", "nats", True, 2, 1, 1e-5),
    "recall": MetricRule("code words recalled", "%", False, 0.05),
    "accuracy": MetricRule("accuracy", "%", False, 0.01),
}


class Spread(Struct):
    """One arm's values of a metric, one for each boot."""

    arm: str
    values: list[float]

    @property
    def middle(self) -> float:
        return median(self.values)


class MetricComparison(Struct, kw_only=True):
    """One metric in every arm, and the test of whether the arms differ in it."""

    name: str
    scope: str  # "alone", "traffic" or a level of concurrency.
    arms: list[Spread]
    # The remaining fields describe the arm that differs most from the first.
    arm: str | None = None
    worse: bool = False
    p_value: float | None = None
    adjusted_p: float | None = None
    differs: bool = False
    undecided: bool = False
    boots_needed: int | None = None
    # The smallest change for the worse that would have been reported. It is a share of the first
    # arm's value, or for a metric that is itself a share, a difference.
    detectable: float | None = None

    @property
    def detectable_words(self) -> str:
        if self.detectable is None:
            return ""
        rule = RULES[self.name]
        size = (
            f"{100 * self.detectable:.3g} points" if rule.unit == "%" else f"{self.detectable:,.0%}"
        )
        return f"{'+' if rule.higher_is_worse else '-'}{size}"


VERDICTS = DIFFERS, UNSTABLE, ILL_CONDITIONED, AGREES = (
    "differs",
    "unstable",
    "ill-conditioned",
    "agrees",
)


class PairCounts(Struct):
    """Counts the pairs of replies that were compared, that differ, and that fail the top-5 rule."""

    compared: int = 0
    parted: int = 0
    failed: int = 0


class PromptParity(Struct, kw_only=True):
    prompt: str
    verdict: str
    # The smallest gap between the two likeliest tokens, at any position of any reply.
    smallest_margin: float | None
    within: PairCounts
    across: PairCounts
    # Arms that always miss its known answer, while another always gets it.
    wrong_in: list[str] = []
    unstable_in: list[str] = []  # Arms whose own boots fail the rule although there is no near tie.


class Parity(Struct, kw_only=True):
    """Whether the arms give the same greedy replies to the same prompts."""

    prompts: list[PromptParity] = []
    p_value: float | None = None
    differs: bool = False
    wrong_arm: str | None = None  # The arm that gets known answers wrong, if there is one.
    unstable_arm: str | None = None  # The only arm whose boots disagree, if there is one.

    def named(self, verdict: str) -> list[PromptParity]:
        return [prompt for prompt in self.prompts if prompt.verdict == verdict]


WITHOUT = "without "  # `Arm.given` starts with this if flags were removed and none added.


class FeatureResult(Struct, kw_only=True):
    """What happened to a fault when one feature was switched off."""

    feature: str  # Programs may match on it. Sentences use `feature_words`.
    off: str  # How it was switched off.
    verdict: Literal["needed", "not needed", "undecided", "untried"]
    boots: int
    faulted: int
    tokens: int  # The tokens that those boots generated in all.
    p_value: float | None = None
    note: str = ""
    spoiled: bool = False  # Another fault, at least as severe, appeared in its place.

    @property
    def feature_words(self) -> str:
        words = dict.fromkeys(("drafts", "drafting"), FEATURES["speculative_tokens"])
        return " or ".join(words.get(part, part) for part in self.feature.split(" or "))

    @property
    def how(self) -> str:
        rest = self.off.removeprefix(WITHOUT)
        spelled = f"`{rest}`" if rest.startswith("-") or "=" in rest else rest
        return f"{'with' if rest == self.off else 'without'} {spelled}"


class RequiredFeatures(Struct, kw_only=True):
    """Which features a fault needs, as `repro explain` found them."""

    fault: str
    boots: int  # The boots of the server with nothing switched off.
    faulted: int
    features: list[FeatureResult]
    by_script: bool = False  # Each boot was sent the reproducer, and not a soak's traffic.

    def having(self, verdict: str) -> list[FeatureResult]:
        return [need for need in self.features if need.verdict == verdict]

    @property
    def postponed(self) -> list[str]:
        """The switches that there was no time to try."""
        return [need.how for need in self.having("untried") if not need.note]

    @property
    def workaround(self) -> str | None:
        if not (safe := [need for need in self.having("needed") if not need.spoiled]):
            return None
        return (
            f"The {fault_name([self.fault])} does not occur {safe[0].how}: 0 of "
            f"{counted(safe[0].boots, 'boot')} against {self.faulted} of {self.boots}."
        )

    @property
    def lines(self) -> list[str]:
        name, lines = fault_name([self.fault]), []
        if not self.boots:
            return ["No further boot could be judged, so no flag was tried.", *self._notes]
        if not self.faulted:
            return [f"The {name} showed in none of {counted(self.boots, 'further boot')}."]
        if needed := [*dict.fromkeys(need.feature_words for need in self.having("needed"))]:
            lines.append(f"It needs {joined(needed)}{', each of them' if len(needed) > 1 else ''}.")
        if spare := [need.how for need in self.having("not needed")]:
            lines.append(f"It still occurs {joined(spare)}.")
        if self.postponed:
            lines.append(f"It has yet to be tried {joined(self.postponed)}.")
        lines += [
            f"Undecided {need.how}: 0 of {counted(need.boots, 'boot')} against {self.faulted} of "
            f"{self.boots} proves little."
            for need in self.having("undecided")
        ]
        return lines + self._notes

    @property
    def _notes(self) -> list[str]:
        return [
            f"{need.how[0].upper()}{need.how[1:]}, {need.note}."
            for need in self.features
            if need.note
        ]


def format_metric(metric: str, number: float) -> str:
    if RULES[metric].unit == "%":
        return f"{number:.1%}"
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def describe_scope(name: str) -> str:
    return {ALONE: "alone", TRAFFIC: "over all traffic"}.get(name, f"at concurrency {name}")


class BaselineResult(Struct, kw_only=True):
    """How a run compares with the earlier runs that `--baseline` named."""

    runs: list[str]
    worse: bool
    details: list[str]
    metrics: list[MetricComparison]
    parity: Parity
