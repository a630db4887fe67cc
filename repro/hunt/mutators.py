"""Makes a new case from old ones, by a few small edits."""

from collections.abc import Callable, Sequence
from random import Random
from typing import Any, get_args

from msgspec.structs import replace

from repro.hunt import cases
from repro.hunt.cases import OWN_TOPIC, Case, Step
from repro.hunt.growth import DIMENSIONS, FACTOR
from repro.hunt.variations import VARIATIONS
from repro.workloads.features.feature import Feature
from repro.workloads.pairs import WAYS

FEW = range(1, 10)  # One step of speculative decoding has as many tokens as a prompt this short.
REPLIES = (1, 2, 3, 4, 5, 8, 12, 16, 17, 24, 33, 48, 65, 130, 300)
COPIES = (1, 2, 3, 4, 5, 8, 9, 17, 33, 64)
PAUSES_MS = (0, 0, 2, 10, 40, 150, 600)
SWITCHES = ("raw", "recall", "forced", "sampled", "stream", "logprobs", "cold")
REARRANGEMENTS = ("repeat", "continue", "neighbour", "splice", "drop", "drop", "swap", "grow")
EDITS = (1, 1, 1, 2, 2, 3, 5)  # A mutant has one of these numbers of edits.


class Mutator:
    def __init__(self, rng: Random) -> None:
        self._rng = rng
        self._features: Sequence[Feature] = ()
        # Each of these gives new values for some of a step's fields, and has a weight.
        self._step_edits: dict[Callable[[Step], dict[str, Any]], float] = {
            self._add_feature: 5,
            self._drop_feature: 1,
            self._vary: 4,
            self._resize: 2,
            self._to_a_few_tokens: 1.5,
            self._to_a_boundary: 3,
            self._change_prefix: 1.5,
            self._change_reply: 2,
            self._flip_switch: 2.5,
            self._disconnect: 1.5,
            self._change_timing: 2,
            self._multiply: 1,
        }

    def fresh(self) -> Case:
        """Returns one short request with made-up values."""
        short = Step(raw=self._rng.random() < 0.15, stream=self._rng.random() < 0.5, reply=4)
        return (replace(short, **self._vary(short)),)

    def mutant(self, case: Case, other: Case, features: Sequence[Feature]) -> Case:
        """`other` may be spliced in. `features` are those that the server accepts."""
        self._features, steps = features, list(case)
        for _ in range(self._rng.choice(EDITS)):
            if self._rng.random() < 0.7:
                self._edit_a_step(steps)
            else:
                self._rearrange(steps, other)
        return tuple(steps[-cases.MOST_STEPS :])

    def _edit_a_step(self, steps: list[Step]) -> None:
        """Half of the edits are made in the step's repeats too, so that they stay repeats."""
        (edit,) = self._rng.choices(list(self._step_edits), list(self._step_edits.values()))
        at, everywhere = self._rng.randrange(len(steps)), self._rng.random() < 0.5
        chosen, fields = steps[at], edit(steps[at])
        for number, step in enumerate(steps):
            if number == at or (everywhere and replace(step, start=chosen.start) == chosen):
                steps[number] = replace(step, **fields)

    def _rearrange(self, steps: list[Step], other: Case) -> None:
        rng, at = self._rng, self._rng.randrange(len(steps))
        step, start = steps[at], rng.choice(get_args(cases.Start))
        match rng.choice(REARRANGEMENTS):
            case "repeat":
                steps.insert(rng.randint(at + 1, len(steps)), replace(step, start=start))
            case "continue":
                kept = rng.choice((step.reply, rng.randint(1, step.reply)))
                steps.insert(at + 1, Step(start="next", raw=step.raw, continues=kept))
            case "neighbour":
                plain = Step(start="beside", topic=rng.randrange(4), raw=rng.random() < 0.5)
                steps.insert(at + 1, replace(plain, pause_ms=rng.choice(PAUSES_MS)))
            case "splice":
                steps[at + 1 : at + 1] = replace(other[0], start=start), *other[1:]
            case "drop" if len(steps) > 1:
                del steps[at]
            case "grow" if not step.given:
                dimension = rng.choice(list(DIMENSIONS.values()))
                big = dimension.step_for(FACTOR * dimension.asked(step))
                sizes = {
                    name: getattr(big, name) for name in ("copies", "tokens", "reply", "topic")
                }
                steps[at] = replace(step, **sizes)
            case "swap":
                steps.insert(rng.randrange(len(steps)), steps.pop(at))

    def _add_feature(self, step: Step) -> dict[str, Any]:
        if not self._features:
            return {}
        new = self._rng.choice(self._features)
        fitting = {each.name for each in self._features if each is not new and each.goes_with(new)}
        kept = [each for each in step.features if each[0] in fitting][1 - cases.MOST_FEATURES :]
        return {"features": (*kept, (new.name, self._rng.randrange(WAYS))), "raw": new.raw}

    def _drop_feature(self, step: Step) -> dict[str, Any]:
        return {"features": step.features[1:]} if step.features else {"variation": None}

    def _vary(self, step: Step) -> dict[str, Any]:
        same = step.variation and self._rng.random() < 0.7
        name = step.variation[0] if step.variation and same else self._rng.choice(list(VARIATIONS))
        return {"variation": (name, self._rng.getrandbits(32))}

    def _resize(self, step: Step) -> dict[str, Any]:
        tokens = round(max(16, step.tokens) * 2 ** self._rng.uniform(-2, 2.5))
        return {"tokens": min(cases.LONGEST_PROMPT, tokens)}

    def _to_a_few_tokens(self, _: Step) -> dict[str, Any]:
        return {"tokens": self._rng.choice(FEW), "raw": True, "boundary": "", "continues": 0}

    def _to_a_boundary(self, step: Step) -> dict[str, Any]:
        """The prompt ends at the boundary or just past it, or the reply crosses it."""
        (boundary,) = self._rng.choices(("block", "chunk", "context", ""), (6, 2, 1, 1))
        offset = self._rng.choice((-1, 0, *FEW, -self._rng.randint(1, min(64, step.reply))))
        return {"boundary": boundary, "offset": offset, "tokens": max(step.tokens, FEW.stop)}

    def _change_prefix(self, step: Step) -> dict[str, Any]:
        if self._rng.random() < 0.5:
            return {"topic": self._rng.randrange(OWN_TOPIC, 3)}
        return {"fork": self._rng.choice((0, 1, 4, 16, self._rng.randint(1, step.tokens)))}

    def _change_reply(self, _: Step) -> dict[str, Any]:
        return {"reply": self._rng.choice(REPLIES)}

    def _flip_switch(self, step: Step) -> dict[str, Any]:
        name = self._rng.choice(SWITCHES)
        return {name: not getattr(step, name)}

    def _disconnect(self, step: Step) -> dict[str, Any]:
        stays = {"leave_chunks": 0, "leave_ms": 0}
        if step.leave_chunks or step.leave_ms:
            return stays
        if step.stream and self._rng.random() < 0.6:
            return {"leave_chunks": self._rng.randint(1, 6), "reply": max(step.reply, 32)}
        return {"leave_ms": round(2 ** self._rng.uniform(0, 9))}

    def _change_timing(self, _: Step) -> dict[str, Any]:
        start = self._rng.choice(get_args(cases.Start))
        return {"start": start, "pause_ms": self._rng.choice(PAUSES_MS) * (start != "alone")}

    def _multiply(self, _: Step) -> dict[str, Any]:
        return {"copies": self._rng.choice(COPIES[: self._rng.choice((5, len(COPIES)))])}
