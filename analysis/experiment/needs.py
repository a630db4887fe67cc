"""Which features a fault needs, from boots that each had one of them switched off."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from analysis.experiment import readback
from analysis.experiment.trial import Arm, signatures
from analysis.faults.incidents import matches, severity
from analysis.survival import log_rank
from analysis.wording import FEATURES, counted, fault_name, joined

FLAGS = "flags"  # The experiment's folder, inside the run's.
ALPHA = 0.01  # For each feature.
NAMES = FEATURES | {"speculative_tokens": "drafts"}
WITHOUT = "without "  # Opens `Arm.given` where flags were taken out, and none put in.


class Need(Struct, kw_only=True):
    feature: str
    off: str  # How it was switched off.
    verdict: Literal["needed", "not needed", "undecided", "untried"]
    boots: int
    faulted: int
    tokens: int  # Over those boots.
    p_value: float | None = None
    note: str = ""
    spoiled: bool = False  # A fault that is no milder showed in its place.

    @property
    def how(self) -> str:
        rest = self.off.removeprefix(WITHOUT)
        spelled = f"`{rest}`" if rest.startswith("-") or "=" in rest else rest
        return f"{'with' if rest == self.off else 'without'} {spelled}"


class Needs(Struct, kw_only=True):
    fault: str
    boots: int  # As the server was given.
    faulted: int
    features: list[Need]

    def having(self, verdict: str) -> list[Need]:
        return [need for need in self.features if need.verdict == verdict]

    @property
    def put_off(self) -> list[str]:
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
            return ["No further boot could be judged, so no flag was tried."]
        if not self.faulted:
            return [f"The {name} showed in none of {counted(self.boots, 'further boot')}."]
        if needed := [need.feature for need in self.having("needed")]:
            lines.append(f"It needs {joined(needed)}{', each of them' * (len(needed) > 1)}.")
        if spare := [need.how for need in self.having("not needed")]:
            lines.append(f"It still occurs {joined(spare)}.")
        if self.put_off:
            lines.append(f"It has yet to be tried {joined(self.put_off)}.")
        lines += [
            f"Undecided {need.how}: 0 of {counted(need.boots, 'boot')} against {self.faulted} of "
            f"{self.boots} proves little."
            for need in self.having("undecided")
        ]
        return lines + [
            f"{need.how[0].upper()}{need.how[1:]}, {need.note}."
            for need in self.features
            if need.note
        ]


def weigh(arms: Sequence[Arm], target: Sequence[str]) -> Needs:
    """The first arm is the server as it was given."""
    lives = arms[0].lives(target)
    return Needs(
        fault=target[0],
        boots=len(lives),
        faulted=sum(life.faulted for life in lives),
        features=[_need(arms[0], arm, target) for arm in arms[1:]],
    )


def _need(base: Arm, arm: Arm, target: Sequence[str]) -> Need:
    lives = arm.lives(target)
    need = Need(
        feature=next((NAMES[name] for name in arm.asks if name in NAMES), "")
        or f"`{arm.given.removeprefix(WITHOUT)}`",
        off=arm.given,
        verdict="untried",
        boots=len(lives),
        faulted=sum(life.faulted for life in lives),
        tokens=sum(life.tokens for life in lives),
    )
    if not lives or not base.counted:
        why = arm.trials[-1].sentence.partition(": ")[2].rstrip(".") if arm.trials else ""
        need.note = why and f"no boot could be judged ({why})"
    elif voids := readback.read([base, arm]).voids:
        need.note = voids[0]
    elif need.faulted:
        need.verdict = "not needed"
    else:
        need.p_value = log_rank([base.lives(target), lives])
        need.verdict = "needed" if need.p_value <= ALPHA else "undecided"
        others = [each for each in signatures(arm.counted) if not matches(each, target)]
        need.note = f"another fault showed: `{others[0]}`" if others else ""
        need.spoiled = bool(others) and severity(others[0]) <= severity(target[0])
    return need
