"""Do the arms give the same greedy replies? Every pair of boots is compared, within an arm too.

The top-5 rule: where two replies part, each one's token is among the other's five likeliest.
"""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
from msgspec import Struct

from analysis.comparison import TOP
from analysis.experiment.trial import Answer, Arm
from analysis.survival import as_extreme, deals

NEAR_TIE = 0.5  # Nats. Rounding alone has parted replies at 0.3.
AGREES, ILL_CONDITIONED, DIFFERS = "agrees", "ill-conditioned", "differs"


class Pairs(Struct):
    compared: int = 0
    parted: int = 0
    failed: int = 0


class Prompt(Struct, kw_only=True):
    prompt: str
    verdict: str
    smallest_margin: float | None  # Between the two likeliest tokens, anywhere in any reply.
    within: Pairs
    across: Pairs
    wrong_in: list[str] = []  # Arms that always miss its known answer, where another never does.


class Parity(Struct, kw_only=True):
    prompts: list[Prompt] = []
    p_value: float | None = None
    differs: bool = False

    def named(self, verdict: str) -> list[Prompt]:
        return [prompt for prompt in self.prompts if prompt.verdict == verdict]


def _ranked(odds: dict[str, float]) -> list[str]:
    return sorted(odds, key=odds.__getitem__, reverse=True)


def _margin(odds: dict[str, float]) -> float | None:
    best = _ranked(odds)[:2]
    return odds[best[0]] - odds[best[1]] if len(best) > 1 else None


def _parting(first: Answer, second: Answer) -> tuple[bool, float] | None:
    """Whether the rule fails there, and how sure the surer one was. None if they do not part."""
    for ours, theirs, our_top, their_top in zip(
        first.tokens, second.tokens, first.top, second.top, strict=False
    ):
        if ours != theirs:
            if min(len(our_top), len(their_top)) < TOP:
                return False, 0
            keeps = ours in _ranked(their_top)[:TOP] and theirs in _ranked(our_top)[:TOP]
            sides = (our_top, theirs), (their_top, ours)
            leads = [max(top.values()) - top.get(other, min(top.values())) for top, other in sides]
            return not keeps, max(leads)
    return None


def compare(arms: Sequence[Arm], alpha: float) -> Parity:
    boots = [(arm.name, trial) for arm in arms for trial in arm.counted]
    failures, parity = np.zeros((len(boots), len(boots))), Parity()
    for key in dict.fromkeys(key for _, trial in boots for key in trial.answers):
        answers = {n: (arm, t.answers[key]) for n, (arm, t) in enumerate(boots) if key in t.answers}
        prompt, failed = _judge(answers)
        if prompt.within.compared or prompt.across.compared or prompt.wrong_in:
            parity.prompts.append(prompt)
            for pair in failed:
                failures[pair] += 1
    sizes = tuple(len(arm.counted) for arm in arms if arm.counted)
    if compared := sum(prompt.across.compared > 0 for prompt in parity.prompts):
        parity.p_value = 1.0
        if failures.any():
            arm_of = np.repeat(np.arange(len(sizes)), sizes)[np.argsort(deals(sizes), axis=1)]
            apart = [
                failures[a, b] * (arm_of[:, a] != arm_of[:, b]) for a, b in np.argwhere(failures)
            ]
            parity.p_value = as_extreme(np.sum(apart, axis=0))
        # Few boots leave the test no small p-value, but no rounding fails half of the prompts.
        broken = sum(prompt.across.failed > 0 for prompt in parity.named(DIFFERS))
        parity.differs = broken >= max(2, compared / 2) or (broken > 0 and parity.p_value <= alpha)
    parity.prompts.sort(key=lambda prompt: (DIFFERS, ILL_CONDITIONED, AGREES).index(prompt.verdict))
    return parity


def _judge(answers: dict[int, tuple[str, Answer]]) -> tuple[Prompt, list[tuple[int, int]]]:
    """Also the pairs of boots that failed the rule clearly."""
    within, across, failed, sure_across = Pairs(), Pairs(), [], 0
    for (a, (arm, first)), (b, (other, second)) in combinations(answers.items(), 2):
        if first.tokens and second.tokens:
            pairs = within if arm == other else across
            pairs.compared += 1
            if parting := _parting(first, second):
                pairs.parted += 1
                pairs.failed += parting[0]
                if parting[0] and parting[1] > NEAR_TIE:
                    failed.append((a, b))
                    sure_across += arm != other
    marks: dict[str, set[bool | None]] = {}
    for arm, answer in answers.values():
        marks.setdefault(arm, set()).add(answer.right)
    wrong = [arm for arm in marks if marks[arm] == {False} and {True} in marks.values()]
    margins = [_margin(odds) for _, answer in answers.values() for odds in answer.top]
    smallest = min((margin for margin in margins if margin is not None), default=None)
    if sure_across and not within.failed:
        verdict = DIFFERS
    elif (
        within.failed
        or across.failed
        or (within.parted + across.parted and (smallest or 0) < NEAR_TIE)
    ):
        verdict = ILL_CONDITIONED
    else:
        verdict = AGREES
    text = next(iter(answers.values()))[1].prompt
    prompt = Prompt(
        prompt=text,
        verdict=verdict,
        smallest_margin=smallest,
        within=within,
        across=across,
        wrong_in=wrong,
    )
    return prompt, failed
