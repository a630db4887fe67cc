"""Checks that each arm's server ran with the settings that were asked of it.

It also finds what else a switch changed, because a verdict has to name that too.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from repro.analysis.wording import FEATURES, label, setting
from repro.experiments.verdicts.trials import Arm, Trial
from repro.servers import DIALECTS

# A cache's size follows from the memory that is free, and so from any other setting.
DERIVED = ("cache_tokens", "prompt_cache_mib")
Settings = dict[str, dict[str, list[Any]]]
"""By setting and by arm, the values that its boots stated."""


@dataclass
class Readback:
    settings: Settings
    mismatches: list[str] = field(default_factory=list)  # How the arms are not what was asked.
    unused: list[str] = field(default_factory=list)  # Features that were on but never used.
    cautions: list[str] = field(default_factory=list)
    # These become cautions if the arms turn out not to differ.
    echoes: list[str] = field(default_factory=list)

    @property
    def differing(self) -> list[str]:
        return [
            name
            for name, arms in self.settings.items()
            if name not in DERIVED and len({str(values) for values in arms.values() if values}) > 1
        ]


class SwitchedFeature(NamedTuple):
    """The one switch in which two arms differ."""

    name: str
    on: str  # The arm that has it.


def feature(arms: Sequence[Arm], read: Readback) -> SwitchedFeature | None:
    asked = {name for arm in arms for name in arm.asks}
    names = asked or set(read.differing)
    if len(arms) != 2 or len(names) != 1 or not all(arm.understood for arm in arms):
        return None
    (name,) = names
    stated = read.settings.get(name, {})
    on = [arm.name for arm in arms if arm.asks.get(name) or any(stated.get(arm.name, []))]
    if name not in FEATURES or len(on) != 1:
        return None
    return SwitchedFeature(" or ".join([FEATURES[name], *side_effects(name, arms)]), on[0])


def _stated(trial: Trial) -> dict[str, Any]:
    """Returns the trial's settings. llama.cpp does not report its cache, so hits stand in."""
    found = {name: value for name, value in trial.settings.items() if value is not None}
    cached = trial.exposure.cached_tokens
    if cached or (cached == 0 and trial.whole):
        found.setdefault("prefix_caching", bool(cached))
    return found


def read(arms: Sequence[Arm]) -> Readback:
    settings: Settings = {}
    for arm in arms:
        for name, value in (pair for trial in arm.counted for pair in _stated(trial).items()):
            values = settings.setdefault(name, {each.name: [] for each in arms})[arm.name]
            if value not in values:
                values.append(value)
    found = Readback(settings)
    arms = [arm for arm in arms if arm.counted]
    asked = [name for arm in arms for name in arm.asks]
    for name in dict.fromkeys(asked):
        _check(name, arms, found)
    if asked and all(arm.understood for arm in arms):
        for name in (name for name in found.differing if name not in asked):
            how = f"{label(name)} is {_listed(settings[name])}"
            found.cautions.append(f"The arms differ in more than was asked: {how}.")
    for name, by_arm in settings.items():
        for arm_name in (each for each in by_arm if len(by_arm[each]) > 1 and name not in DERIVED):
            both = " and ".join(map(setting, by_arm[arm_name]))
            found.cautions.append(f"The boots of {arm_name} differ in {label(name)}: {both}.")
    return found


def _check(name: str, arms: Sequence[Arm], found: Readback) -> None:
    stated = found.settings.get(name, {})
    if silent := [arm.name for arm in arms if not stated.get(arm.name)]:
        found.cautions.append(
            f"The server does not state its {label(name)} in the arm {' or '.join(silent)}, so the "
            "flag is taken on trust."
        )
    if any(name in trial.echoed for arm in arms if arm.asks.get(name) for trial in arm.counted):
        remedies = " ".join(filter(None, (d.settings.echo_remedy for d in DIALECTS.values())))
        found.echoes.append(
            f"The server's log only repeats the {label(name)} that was asked for. {remedies}"
        )
    alone = all(arm.understood and arm.asks.keys() <= {name} for arm in arms)
    if alone and not silent and name not in found.differing and len({a.given for a in arms}) > 1:
        value = setting(stated[arms[0].name][0])
        found.mismatches.append(f"the arms came out the same, with {label(name)} {value} in each")
        return
    for arm in arms:
        wanted, values = arm.asks.get(name), stated.get(arm.name, [])
        size = arm.sizes.get(name) if name in arm.asks else None
        unmet = [value for value in values if wanted is not None and bool(value) != wanted]
        # A server may round a size, so another value only counts if the arms came out equal.
        if size is not None and size not in values and name not in found.differing:
            unmet = values
        # A boot that died early may have had no cache hit yet, which reads as no cache.
        if unmet and (unmet == values or not wanted):
            asked = f"{label(name)} {setting(size if wanted is None else wanted)}"
            found.mismatches.append(
                f"{arm.name} asked for {asked}, and the server ran with {setting(unmet[0])}"
            )
        elif (wanted or any(values)) and (idle := _idle(name, arm)):
            found.unused.append(f"{arm.name} had {idle}")


def _idle(name: str, arm: Arm) -> str | None:
    exposures = [trial.exposure for trial in arm.counted]
    if not any(trial.whole for trial in arm.counted):
        return None
    if name == "speculative_tokens" and all(e.draft_acceptance is None for e in exposures):
        return "speculative decoding on, and no draft token was seen"
    if name == "prefix_caching" and not any(e.cached_tokens for e in exposures):
        return "its prefix cache on, and no hit was seen"
    return None


def _listed(arms: dict[str, list[Any]]) -> str:
    return ", ".join(
        f"{'/'.join(map(setting, values))} in {arm}" for arm, values in arms.items() if values
    )


SIDE_EFFECTS = [effect for dialect in DIALECTS.values() for effect in dialect.side_effects]


def known_side_effects(trial: Trial) -> dict[str, bool]:
    """Says for each known side effect whether this boot's command has it."""
    launch, flags = trial.options.launch, trial.options.flags
    # The flags in the table are those of other servers, which only `--launch` starts.
    command = " ".join(map(str, [launch, *flags])) if launch else ""
    return {e.changes: e.flag in command and not re.search(e.unless, command) for e in SIDE_EFFECTS}


def side_effects(name: str, arms: Sequence[Arm]) -> list[str]:
    """Lists what differs between the arms besides the setting `name`."""
    trials = [trial for arm in arms for trial in arm.counted]
    known = [
        e.changes
        for e in SIDE_EFFECTS
        if len({known_side_effects(trial)[e.changes] for trial in trials}) > 1
    ]
    return known + [
        words
        for other, words in FEATURES.items()
        if other != name
        and len({bool(v) for t in trials if (v := t.settings.get(other)) is not None}) > 1
    ]
