"""Experiments whose arms are all drawn from one distribution."""

import math
from random import Random

from analysis.experiment.contrast import contrast
from analysis.experiment.result import Combined
from analysis.experiment.trial import Answer, Arm, Seen, Trial
from analysis.exposure import Exposure
from analysis.figures import ALONE, TRAFFIC, Figure

BUDGET, CRASH = 20_000, "crash:illegal_memory"
BOOTS = (5, 20, 30)  # An arm, at the first verdict and after each extension.
SCOPES = ("32", "64", TRAFFIC)
TYPICAL = {"throughput": 800, "ttft": 120, "stall": 90, "acceptance": 2.8, "kl": 3e-4}
QUESTIONS, PARITY_PROMPTS = 60, 8


def trial(tokens: int, fault: str | None = None) -> Trial:
    return Trial(
        folder="",
        verdict="fault" if fault else "clean",
        whole=not fault,
        faults=[Seen(fault, tokens)] if fault else [],
        exposure=Exposure(generated_tokens=tokens),
    )


def answer(first: str, margin: float = 3) -> Answer:
    """Of one token, whose rivals are its own."""
    rivals = {f"{first}{rank}": -0.1 - margin - rank for rank in range(5)}
    return Answer(prompt="a prompt", tokens=[first], top=[{first: -0.1, **rivals}])


class World:
    """One server: how often it crashes, and how much its figures and answers vary."""

    def __init__(self, rng: Random) -> None:
        self._rng = rng
        self.crashes = rng.choice([0, 0, 0.2, 0.5, 0.8, 0.99])  # The share of its boots.
        self._spreads = {name: rng.choice([0.02, 0.08, 0.25]) for name in TYPICAL}
        self._spreads["kl"] = rng.choice([0.3, 1])
        self._odds = [rng.choice([0, 1, 1, 1, rng.random()]) for _ in range(QUESTIONS)]
        self._unstable = rng.choice([0, 0, 1, 3])  # Prompts whose reply is a toss-up.
        self._empty, self._recall = rng.choice([0, 0.02]), rng.choice([1, 0.8])

    def boot(self) -> Trial:
        rng, rate = self._rng, -math.log1p(-self.crashes) / BUDGET
        death = math.ceil(rng.expovariate(rate)) if rate else BUDGET
        made = trial(min(death, BUDGET), CRASH if death < BUDGET else None)
        busy = 1.5 if rng.random() < 0.05 else 1  # Another job shared the machine.
        for scope in (ALONE, *SCOPES):
            for name, typical in TYPICAL.items():
                slowed = {"throughput": 1 / busy, "ttft": busy, "stall": busy}.get(name, 1)
                value = typical * slowed * rng.lognormvariate(0, self._spreads[name])
                made.figures.append(Figure(name, scope, value, 100))
            for name, chance in (("empty", self._empty), ("recall", self._recall)):
                share = sum(rng.random() < chance for _ in range(50)) / 50
                made.figures.append(Figure(name, scope, share, 50))
        rights = [rng.random() < odds for odds in self._odds]
        made.figures.append(Figure("accuracy", TRAFFIC, sum(rights) / QUESTIONS, QUESTIONS))
        made.answers = {f"q{at}/0": Answer(right=right) for at, right in enumerate(rights)}
        for at in range(PARITY_PROMPTS):
            made.answers[f"p{at}/0"] = answer(rng.choice("ab") if at < self._unstable else "a")
        return made


def reports_a_difference(result: Combined) -> bool:
    """Anywhere in it, and not only in its verdict."""
    replies = result.parity is not None and result.parity.differs
    return result.arms_differ or replies or any(metric.differs for metric in result.metrics)


def equal_arms(seed: int) -> tuple[bool, int]:
    """Whether any verdict reported a difference, and the extensions that it took."""
    rng = Random(seed)
    world, arms = World(rng), [Arm(name=name) for name in "abc"[: rng.choice([2, 2, 2, 3])]]
    for look, boots in enumerate(BOOTS):
        for arm in arms:
            arm.trials += [world.boot() for _ in range(boots - len(arm.trials))]
        result = contrast(arms, look=look)
        if (alarmed := reports_a_difference(result)) or not result.boots_needed:
            break
    return alarmed, look
