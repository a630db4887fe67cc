"""Finds the first bad version, although a bad version may not fail on every boot.

The bisection is Bayesian. Each boot updates a posterior over the first bad version and over the
share of its boots that show the fault. So a rare fault gets many repeats, and a sure one few.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from repro.analysis.correlation.spans import Floats
from repro.analysis.wording import counted, fault_name, joined, label
from repro.experiments.verdicts import readback
from repro.experiments.verdicts.journal import Journal, Version
from repro.experiments.verdicts.result import HOW_TO_RESUME, ExperimentSummary, tabulate
from repro.experiments.verdicts.survival import log_rank
from repro.experiments.verdicts.trials import Arm, Trial

# These values are judgements, not measurements. The prior favours faults that show on nearly every
# boot. `make error-rates` measures how often the right commit is found.
CONFIDENCE = 0.99
RATES = np.array([0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.99])
RATE_PRIOR = np.array([0.05, 0.08, 0.1, 0.12, 0.1, 0.1, 0.1, 0.35])
FALSE_POSITIVE_RATE = 0.002  # The chance that a good version seems to show the fault.
# The first bad version must fail this often, and the one before it be clean this often.
CONFIRMING_BOOTS = 2
MAX_VOID_BOOTS = 2  # A version is skipped after this many boots that could not be judged.


@dataclass
class BootCounts:
    """The boots of one version. A void boot was neither clean nor showed the target fault."""

    faulted: int = 0
    clean: int = 0
    void: int = 0
    unbuilt: bool = False

    @property
    def skipped(self) -> bool:
        return not (self.faulted or self.clean) and (self.unbuilt or self.void >= MAX_VOID_BOOTS)

    @property
    def exhausted(self) -> bool:
        """No further boot of it is worth trying."""
        return self.unbuilt or self.void >= MAX_VOID_BOOTS * (1 + self.faulted + self.clean)


def count(
    trials: Sequence[Sequence[Trial]], target: Sequence[str], needs_kl: bool
) -> list[BootCounts]:
    """Counts each version's boots. With `needs_kl`, a boot is only clean if its KL was measured."""
    seen = (trial.showing(target) for version in trials for trial in version)
    latest = max((fault.tokens for fault in seen if fault), default=0)

    def is_clean(trial: Trial) -> bool:
        lasted = trial.whole or trial.exposure.generated_tokens > 2 * latest
        return (
            trial.counts
            and lasted
            and (not needs_kl or any("kl" in c.figures for c in trial.checks))
        )

    found = []
    for version in trials:
        faulted = sum(trial.showing(target) is not None for trial in version)
        clean = sum(is_clean(trial) for trial in version if not trial.showing(target))
        found.append(BootCounts(faulted, clean, len(version) - faulted - clean))
    return found


class Posterior:
    """The last version is known to be bad. Index 0 means that the first one is bad too."""

    def __init__(self, tries: Sequence[BootCounts]) -> None:
        self.tries = tries
        faulted, clean = (np.array([[getattr(t, n)] for t in tries]) for n in ("faulted", "clean"))
        as_bad = faulted * np.log(RATES) + clean * np.log1p(-RATES)
        as_good = faulted * np.log(FALSE_POSITIVE_RATE) + clean * np.log1p(-FALSE_POSITIVE_RATE)
        fit = np.cumsum(as_bad[::-1], axis=0)[::-1] + np.cumsum(as_good, axis=0) - as_good
        weights = np.exp(fit - fit.max()) * RATE_PRIOR
        # Rows are first bad versions, and columns are rates.
        self._joint: Floats = weights / weights.sum()

    @property
    def rate(self) -> float:
        return float(self._joint.sum(axis=0) @ RATES)

    def likeliest(self) -> tuple[range, float]:
        """Returns the likeliest first bad versions, and their probability.

        A skipped version cannot be told from the next one that runs, so they form one range.
        """
        ends = [at + 1 for at, t in enumerate(self.tries[:-1]) if not t.skipped] + [len(self.tries)]
        spans = map(range, [0, *ends], ends)
        chances = self._joint.sum(axis=1)
        return max(((s, float(chances[s.start : s.stop].sum())) for s in spans), key=lambda s: s[1])

    def unconfirmed(self) -> int | None:
        """Returns the likeliest first bad version or its parent, if either needs more boots."""
        span, _ = self.likeliest()
        if self.tries[span[-1]].faulted < CONFIRMING_BOOTS and not self.tries[span[-1]].exhausted:
            return span[-1]
        before = self.tries[span.start - 1]
        return (
            span.start - 1
            if span.start and before.clean < CONFIRMING_BOOTS and not before.exhausted
            else None
        )

    @property
    def settled(self) -> bool:
        return self.likeliest()[1] >= CONFIDENCE and self.unconfirmed() is None

    def information_gain(self) -> Floats:
        """Returns the expected information from one more boot of each version, in nats."""
        chances = self._joint.sum(axis=1)
        shown = self._joint @ RATES
        own = np.cumsum(chances * _entropy(shown / np.maximum(chances, 1e-300)))
        later = np.maximum(0, 1 - np.cumsum(chances))
        gain = (
            _entropy(np.cumsum(shown) + later * FALSE_POSITIVE_RATE)
            - own
            - later * _entropy(np.array(FALSE_POSITIVE_RATE))
        )
        return np.where([t.exhausted for t in self.tries], -1.0, np.maximum(gain, 0))

    def next_versions(self, boots: int, built: int | None, build_cost: float) -> list[int]:
        """Chooses the versions to boot. All but `built` cost `build_cost` boots more to build."""
        if self.likeliest()[1] >= CONFIDENCE:
            return [] if (at := self.unconfirmed()) is None else [at]
        information_gain = self.information_gain() / (
            1 + build_cost * (np.arange(len(self.tries)) != built)
        )
        if information_gain.max() <= 0:
            return []
        if boots == 1:
            return [int(information_gain.argmax())]
        # Boots that run in parallel are spread over the quantiles of the posterior.
        useful, chances = np.flatnonzero(information_gain > 0), np.cumsum(self._joint.sum(axis=1))
        marks = np.arange(1, boots) / boots
        spread = [int(useful[np.abs(chances[useful] - mark).argmin()]) for mark in marks]
        return [int(information_gain.argmax()), *spread]


def _entropy(p: Floats) -> Floats:
    p = np.clip(p, 1e-12, 1 - 1e-12)
    return np.asarray(-p * np.log(p) - (1 - p) * np.log1p(-p))


LISTED = 8


def posterior_of(journal: Journal, arms: Sequence[Arm]) -> Posterior:
    """`arms` has one entry for each version."""
    needs_kl = journal.options.get("max_kl") is not None and journal.target == ("divergence",)
    tries = count([arm.trials for arm in arms], journal.target, needs_kl)
    unbuilt = {boot.arm for boot in journal.boots if boot.folder is None}
    for version, each in zip(journal.versions, tries, strict=True):
        each.unbuilt = version.name in unbuilt
    return Posterior(tries)


def judge(journal: Journal, arms: Sequence[Arm]) -> ExperimentSummary:
    posterior, versions = posterior_of(journal, arms), journal.versions
    tried = [
        arm for arm, tries in zip(arms, posterior.tries, strict=True) if arm.trials or tries.unbuilt
    ]
    result = tabulate(tried, journal.target, tested=False)
    fault = fault_name(journal.target, [each.signature for each in result.faults])
    result.cautions = _skips(journal, arms, posterior.tries)
    span, result.confidence = posterior.likeliest()
    last, bad = posterior.tries[-1], versions[-1].short
    if not any(tries.faulted for tries in posterior.tries):
        result.confidence = None
        advice = "Raise --tokens, or give the traffic that brings it on."
        if journal.target == ("divergence",):
            advice += (
                " Each boot is only compared with itself. To compare two versions, use `repro ab`."
            )
        result.sentence = (
            f"Inconclusive: the bad version, {bad}, showed no {fault} in "
            f"{counted(last.clean, 'boot')}. {advice}"
            if last.clean
            else f"Inconclusive: the bad version, {bad}, could not be tried."
        )
    elif not posterior.settled:
        result.sentence = (
            f"Inconclusive: the likeliest first bad version is {_named(versions, span)}, at "
            f"{result.confidence:.0%}. {HOW_TO_RESUME}"
        )
    elif span.start == 0:
        oldest, share = versions[span[-1]].short, _share(posterior.tries[span[-1]])
        result.sentence = (
            f"Inconclusive: the good version, {oldest}, shows the {fault} too, in {share}. Start "
            "from an earlier one."
            if len(span) == 1
            else f"Inconclusive: {oldest} shows the {fault} in {share}, and no version before it "
            "could be tried, not even the good one."
        )
    else:
        _name_first_bad(result, journal, arms, posterior, fault)
    return result


def _name_first_bad(
    result: ExperimentSummary,
    journal: Journal,
    arms: Sequence[Arm],
    posterior: Posterior,
    fault: str,
) -> None:
    span, _ = posterior.likeliest()
    versions, first_bad, parent = journal.versions, span[-1], span.start - 1
    result.verdict, result.arms_differ = "fault", True
    result.first_bad = [versions[at].name for at in span]
    sides = arms[: span.start], arms[span.start :]
    result.p_value = log_rank(
        [
            [observation for a in side for observation in a.observations(journal.target)]
            for side in sides
        ]
    )
    doubt = ", as those before the last could not be judged" if len(span) > 1 else ""
    result.sentence = (
        f"The first bad version is {_named(versions, span)}{doubt}: the "
        f"{fault} struck {_share(posterior.tries[first_bad])} of "
        f"{versions[first_bad].short}, against {_share(posterior.tries[parent])} of "
        f"{versions[parent].short} before it."
    )
    result.details = [
        f"That is {min(result.confidence or 0, 0.999):.1%} sure, given that the fault came with "
        f"one version and stayed. An estimated {posterior.rate:.0%} of a bad version's boots "
        "show it."
    ]
    read = readback.read([arms[parent], arms[first_bad]])
    result.settings = read.settings
    if changed := [label(name) for name in read.differing if name != "version"]:
        result.details.append(f"The two also run with other settings: {joined(changed)}.")


def _share(tries: BootCounts) -> str:
    return f"{tries.faulted} of {counted(tries.faulted + tries.clean, 'boot')}"


def _named(versions: Sequence[Version], span: range) -> str:
    first = versions[span.start]
    if len(span) == 1:
        return f"{first.short} ({first.subject})" if first.subject else first.short
    if len(span) > LISTED:
        return f"one of the {len(span)} from {first.short} to {versions[span[-1]].short}"
    return f"one of {joined([versions[at].short for at in span])}"


def _skips(journal: Journal, arms: Sequence[Arm], tries: Sequence[BootCounts]) -> list[str]:
    logs = {boot.arm: boot.build_log for boot in journal.boots if boot.folder is None}
    lines = []
    for version, arm, each in zip(journal.versions, arms, tries, strict=True):
        if each.unbuilt:
            last = " / ".join(logs[version.name].split("\n")[-3:])[-300:]
            lines.append(f"{version.short} was skipped, as it did not build: {last}")
        elif each.skipped:
            unmeasured = arm.trials[-1].verdict == "clean"
            why = "its KL could not be measured." if unmeasured else arm.trials[-1].sentence
            lines.append(f"{version.short} was skipped, as its boots could not tell: {why}")
    return lines
