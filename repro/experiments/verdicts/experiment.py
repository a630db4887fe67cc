"""Judges an experiment's folder, or several run folders together."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from repro.analysis.correlation import correlate
from repro.analysis.exposure import Exposure
from repro.analysis.faults.incidents import severity
from repro.analysis.results import Factor, RequiredFeatures, rate_ratio
from repro.analysis.wording import counted, label, setting
from repro.core.record import BOOTS, JOURNAL, Record, RecordError
from repro.experiments.verdicts import bisection, readback, replay_and_explain
from repro.experiments.verdicts.comparison import compare_arms
from repro.experiments.verdicts.journal import PILOT, BootEntry, Journal, read
from repro.experiments.verdicts.readback import DERIVED
from repro.experiments.verdicts.result import HOW_TO_RESUME, ExperimentSummary
from repro.experiments.verdicts.survival import SurvivalObservation, log_rank, tokens_per_fault
from repro.experiments.verdicts.target_fault import COMMON
from repro.experiments.verdicts.trials import (
    UNREADY,
    Arm,
    Loader,
    Trial,
    load,
    signatures,
    trial_of,
    with_unshared_faults,
)

AFTER_A_FAULT = {
    "replay": replay_and_explain.judge_replays,
    "explain": replay_and_explain.judge_ablation,
}


class Experiment:
    """An experiment's folder: its journal, and its boots as trials."""

    def __init__(self, folder: Path, journal: Journal, load: Loader = load) -> None:
        self.folder, self.journal, self._load = folder, journal, load
        self._trials: dict[str, Trial] = {}

    def trial(self, boot: BootEntry) -> Trial:
        link = f"{BOOTS}/{boot.folder}"
        if link not in self._trials:
            try:
                if not (self.folder / link).resolve().is_relative_to(self.folder.resolve()):
                    raise RecordError(f"{link} leads out of the experiment's folder.")
                Record(self.folder / link)
            except RecordError as error:
                said = f"Unreadable: {error}"
                trial = Trial(
                    folder=link, verdict="inconclusive", sentence=said, exposure=Exposure()
                )
            # This is outside the `try`, so that a failure to write a summary is an error and does
            # not silently drop the boot.
            else:
                trial = trial_of(*self._load(self.folder / link))
            self._trials[link] = replace(trial, folder=link, node=boot.node)
        return self._trials[link]

    def arms(self, pilots: bool = False) -> list[Arm]:
        """Returns the arms with their trials. A bisection has one arm for each version."""
        journal = self.journal
        arms = {arm.name: replace(arm, trials=[]) for arm in journal.arms}
        arms |= {v.name: Arm(name=v.short, given=v.subject) for v in journal.versions}
        for boot in sorted(journal.boots, key=lambda boot: boot.round):
            wanted = bool(journal.versions) or (boot.round <= PILOT) == pilots
            if wanted and boot.folder and boot.arm in arms:
                arms[boot.arm].trials.append(self.trial(boot))
        every = [trial for arm in arms.values() for trial in arm.trials]
        for arm in arms.values():
            arm.trials = [with_unshared_faults(trial, every) for trial in arm.trials]
        return list(arms.values())

    def judge(self, followed: Sequence[str] = ()) -> ExperimentSummary:
        journal, arms = self.journal, self.arms()
        if journal.versions:
            return bisection.judge(replace(journal, target=tuple(followed) or journal.target), arms)
        if journal.command in AFTER_A_FAULT and arms:
            followed = tuple(followed) or journal.target
            return AFTER_A_FAULT[journal.command](replace(journal, target=followed), arms)
        for arm, pilots in zip(arms, self.arms(pilots=True), strict=True):
            arm.trials[:0] = [trial for trial in pilots.trials if trial.verdict == UNREADY]
        finished = journal.looks and journal.judged == len(journal.boots)
        result = compare_arms(arms, followed or self._target(arms), journal.looks - bool(finished))
        boots = (
            f"{sum(a.boots for a in result.arms)} of {counted(journal.planned * len(arms), 'boot')}"
        )
        if not finished:
            # A verdict at a moment of the user's choosing would raise the rate of false alarms.
            if all(arm.counted for arm in arms):
                result.details.insert(0, f"So far: {result.sentence}")
            result.verdict, result.arms_differ, result.boots_needed = "inconclusive", False, None
            result.sentence = f"Inconclusive: it stopped after {boots}. {HOW_TO_RESUME}"
        elif any(len(arm.trials) < journal.planned for arm in arms):
            result.cautions.append(f"It stopped after {boots}.")
        seen = [fault.signature for fault in result.faults]
        piloted = signatures(trial for arm in self.arms(pilots=True) for trial in arm.counted)
        if finished and (lost := [signature for signature in piloted if signature not in seen]):
            result.cautions.append(f"The pilot showed `{lost[0]}`, and no later boot did.")
        return result

    def _target(self, arms: Sequence[Arm]) -> Sequence[str]:
        """Returns the pilot's target, unless it never showed again or a worse fault is common.

        This ignores which arm a boot was in, so it adds no false alarms.
        """
        chosen, trials = self.journal.target, [trial for arm in arms for trial in arm.counted]
        if not chosen or self.journal.options.get("fault") or not (seen := signatures(trials)):
            return chosen
        common = sum(trial.showing(seen[:1]) is not None for trial in trials) >= COMMON
        outranked = common and severity(seen[0]) < severity(chosen[0])
        return () if outranked or not any(trial.showing(chosen) for trial in trials) else chosen

    def conclude(self, followed: Sequence[str] = ()) -> ExperimentSummary:
        result = self.judge(followed)
        by_flags = result.arms_differ and not self.journal.versions
        # A replay's boots all send the same, so no factor varies.
        if self.journal.command != "replay":
            add_correlations(result, self.arms(), self.folder, by_flags)
        return result


def required_features_in(run: Path) -> RequiredFeatures | None:
    """Returns what `explain` has learned about that run's fault, if it was run."""
    folder = run / replay_and_explain.FLAGS
    if folder.is_symlink() or not (folder / JOURNAL).is_file():
        return None
    kept = read(folder)
    return (
        replay_and_explain.required_features(Experiment(folder, kept).arms(), kept.target)
        if kept.arms
        else None
    )


def add_correlations(
    result: ExperimentSummary, arms: Sequence[Arm], base: Path, by_flags: bool
) -> None:
    targets = [result.target] if result.target else []
    targets += [(fault.signature,) for fault in result.faults if not fault.target]
    seen = [fault.signature for fault in result.faults]
    for target in targets[:3]:
        # In an arm that never shows the fault, a clean request says nothing about its trigger.
        prone = [arm for arm in arms if any(trial.showing(target) for trial in arm.counted)]
        runs = [
            (Record(Path(os.path.normpath(base / trial.folder))), trial.strikes(target))
            for arm in prone
            for trial in arm.counted
        ]
        boots = (
            [
                (t.settings | readback.known_side_effects(t), t.observation(target))
                for a in arms
                for t in a.counted
            ]
            if by_flags
            else []
        )
        if runs:
            some_arms = by_flags and len(prone) < len(arms)
            result.correlations.append(
                correlate(runs, target, _setting_factors(boots), seen, some_arms)
            )


Boots = Sequence[tuple[dict[str, Any], SurvivalObservation]]


def _setting_factors(boots: Boots) -> list[Factor]:
    """Tests each server setting in which the boots differ, and returns the likeliest first.

    Settings that divide the boots in the same way are one factor.
    """
    divisions: dict[tuple[int, ...], list[str]] = {}
    for name in dict.fromkeys(name for settings, _ in boots for name in settings):
        values = [str(settings.get(name)) for settings, _ in boots]
        if "None" not in values and name not in DERIVED and 1 < len(set(values)) < len(values):
            divisions.setdefault(tuple(map(values.index, values)), []).append(name)
    factors = []
    for division, (name, *others) in divisions.items():
        groups: dict[int, list[SurvivalObservation]] = {}
        for first, (_, observation) in zip(division, boots, strict=True):
            groups.setdefault(first, []).append(observation)
        worst = min(groups, key=lambda first: tokens_per_fault(groups[first]))
        value = setting(boots[worst][0][name])
        observations = [observation for _, observation in boots]
        inside, faults = (
            sum(observation.faulted for observation in each)
            for each in (groups[worst], observations)
        )
        share = max(1, sum(t for t, _ in groups[worst])) / max(1, sum(t for t, _ in observations))
        factors.append(
            Factor(
                name=label(name),
                condition=f"{label(name)} {value}",
                value=value,
                faults=inside,
                of=faults,
                exposure=share,
                rate_ratio=rate_ratio(inside, faults, share),
                p_value=min(1, log_rank(list(groups.values())) * len(divisions)),
                confounded_with=list(map(label, others)),
            )
        )
    return sorted(factors, key=lambda factor: factor.p_value)


GIVEN = ("launch", "defect", "flags", "env", "extra_body")
Traits = dict[str, Any]


def into_arms(trials: Sequence[Trial]) -> list[Arm]:
    """Sorts runs that were made by hand into arms, by their commands and reported settings.

    If most runs have a command of their own, the settings alone decide.
    """
    served = [trial for trial in trials if trial.counts]
    stated = {name: None for trial in served for name in trial.settings if name not in DERIVED}
    names = [n for n in stated if all(trial.settings.get(n) is not None for trial in served)]

    def settings(trial: Trial) -> Traits:
        return {name: trial.settings.get(name) for name in names}

    def both(trial: Trial) -> Traits:
        return settings(trial) | _given(trial)

    arms = _split(served, both, names)
    if len(arms) == len(served) > 2 or len(arms) > len(served) / 2 + 1:
        arms = _split(served, settings, names)
    for trial in (trial for trial in trials if not trial.counts):
        homes = (a for a in arms if a.trials[0].counts and _given(a.trials[0]) == _given(trial))
        if home := next(homes, None):
            home.trials.append(trial)
        elif arms:
            arms[0].trials.append(trial)
        else:
            arms.append(Arm(name="all runs", trials=[trial]))
    return arms


def command(trial: Trial) -> str:
    return str(_given(trial))


def _given(trial: Trial) -> Traits:
    return {name: getattr(trial.options, name) or None for name in GIVEN}


def _split(
    trials: Sequence[Trial], traits: Callable[[Trial], Traits], stated: list[str]
) -> list[Arm]:
    groups: dict[str, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(str(traits(trial)), []).append(trial)
    firsts = [traits(members[0]) for members in groups.values()]
    apart = [
        name for name in (firsts[0] if firsts else ()) if len({str(t[name]) for t in firsts}) > 1
    ]
    switches = [name for name in apart if name in stated]
    titles = [", ".join(f"{label(n)} {setting(t[n])}" for n in switches) for t in firsts]
    if len(set(titles)) < len(titles) or max(map(len, titles), default=0) > 60:
        titles = [f"group {number}" for number in range(1, len(titles) + 1)]
    return [
        Arm(
            name=title or "all runs",
            given=" ".join(_spelled(name, own[name]) for name in apart if name in GIVEN).strip(),
            understood=all(name in stated or name == "flags" for name in apart),
            trials=members,
        )
        for title, own, members in zip(titles, firsts, groups.values(), strict=True)
    ]


def _spelled(option: str, value: Any) -> str:
    if isinstance(value, list | tuple):
        return " ".join(f"--defect {item}" if option == "defect" else str(item) for item in value)
    return "" if value is None else str(value)


def judge_together(
    trials: Sequence[Trial], out: Path, followed: Sequence[str]
) -> ExperimentSummary:
    """Judges separate runs as an experiment. Links to them are relative to the folder `out`."""
    trials = [replace(t, folder=os.path.relpath(t.folder, out.resolve())) for t in trials]
    arms = into_arms([with_unshared_faults(trial, trials) for trial in trials])
    result = compare_arms(arms, followed, extends=False)
    for arm in arms:
        if len(commands := {command(trial) for trial in arm.trials}) > 1:
            result.cautions.append(f"{len(commands)} different commands are pooled in {arm.name}.")
    if len(arms) > 1:
        result.details += [f"{arm.name}: {arm.given}" for arm in arms if arm.given]
        result.cautions.append(
            "These runs were not interleaved by `repro ab`, so whatever else changed between the "
            "groups is mixed in."
        )
    add_correlations(result, arms, out.resolve(), by_flags=True)
    return result
