"""The cases that a corpus begins with: the workloads' shapes in small, and each feature once."""

from collections.abc import Iterator

from msgspec.structs import replace

from repro.hunt.cases import OWN_TOPIC, Case, Step
from repro.hunt.corpus import Entry
from repro.hunt.rendering import TINY
from repro.hunt.variations import VARIATIONS
from repro.workloads.features import by_name

SHAPE_WORTH, VARIATION_WORTH, FEATURE_WORTH = 6.0, 12.0, 0.5


def shapes() -> Iterator[Case]:
    for raw in (True, False):
        short, cached = Step(raw=raw), Step(raw=raw, tokens=200)
        again = replace(cached, start="next")
        yield (short,)
        yield cached, again
        yield cached, replace(again, fork=20)
        yield cached, replace(cached, topic=1, tokens=400), replace(cached, tokens=260)
        yield replace(cached, reply=40, forced=True), replace(again, continues=33)
        yield replace(cached, boundary="block"), replace(again, boundary="block")
        yield replace(short, reply=48), replace(short, topic=1, start="beside", pause_ms=20)
        yield replace(short, reply=64, forced=True, leave_chunks=2), replace(again, topic=1)
    cold, sampled = Step(cold=True), Step(cold=True, sampled=True, reply=24)
    yield cold, replace(cold, start="next", stream=False)
    yield sampled, replace(sampled, start="next")
    yield Step(features=(("temperature", 0),)), replace(cold, topic=1, start="beside")
    other = Step(raw=True, topic=1, tokens=TINY + 4)
    for tokens in (1, 3, 6):
        tiny = Step(raw=True, tokens=tokens, reply=6)
        yield tiny, other, tiny
        yield (
            other,
            replace(tiny, start="beside", pause_ms=10),
            replace(tiny, start="next", topic=2),
        )
    yield (Step(raw=True, boundary="chunk", offset=1),)
    yield (Step(boundary="context", offset=-8, reply=24, forced=True),)
    yield (Step(topic=OWN_TOPIC, copies=5, recall=True),)
    yield (Step(topic=OWN_TOPIC, copies=6, tokens=1000, reply=64, forced=True),)


def seeds() -> Iterator[Entry]:
    """The features' own trials come anyway, so those seeds are worth the least."""
    yield from (Entry(case, SHAPE_WORTH, is_due=True) for case in shapes())
    for name in VARIATIONS:
        yield Entry((Step(variation=(name, 0)),), VARIATION_WORTH)
    for feature in by_name().values():
        if feature.combines:
            yield Entry((Step(raw=feature.raw, features=((feature.name, 0),)),), FEATURE_WORTH)
