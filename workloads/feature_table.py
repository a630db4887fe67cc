"""Tries each optional feature by itself. The `conformance` check makes the table from this."""

from collections.abc import Iterator
from random import Random

from msgspec.structs import replace

from repro.core.reply import Outcome
from repro.core.request import PROBE
from repro.workloads.features import by_name, planning
from repro.workloads.features.feature import Feature
from repro.workloads.features.planning import ACCEPTED
from repro.workloads.features.trial import WORKS
from repro.workloads.plan import Plan, Session, Waves
from repro.workloads.text import codewords

TOUCH_TOKENS = 2


def waves(plan: Plan) -> Waves:
    """A short soak may not get through the trials, so each feature is first sent once."""
    if not (plan.patient or plan.feature_statuses):
        yield first_uses(plan)
    yield from _trials(plan, lethal=False)
    if plan.patient:
        yield from _trials(plan, lethal=True)


def first_uses(plan: Plan) -> list[Session]:
    waiting = (each for each in by_name().values() if each.combines and not each.lethal)
    return [_touch(plan, waiting) for _ in range(plan.at_once(4))]


def lethal_waves(plan: Plan) -> Waves:
    """A crash ends the soak, so these come once all the cheap workloads have had a turn."""
    if plan.patient:  # Whoever asks for the table gets all the rest of it first.
        return
    for needed in {each.needs: None for each in by_name().values() if each.lethal and each.needs}:
        if plan.feature_statuses.get(needed) in (None, ACCEPTED):  # The first turn was too short.
            yield from trial(plan, by_name()[needed])
    yield from _trials(plan, lethal=True)


def _trials(plan: Plan, lethal: bool) -> Waves:
    """What has worked is tried again in each pass, since it may have stopped working."""
    for feature in by_name().values():
        if feature.lethal == lethal and plan.feature_statuses.get(feature.name) in (
            None,
            ACCEPTED,
            WORKS,
        ):
            yield from trial(plan, feature)


def _touch(plan: Plan, features: Iterator[Feature]) -> Session:
    for feature in features:
        if not planning.obstacle(feature, plan.profile, plan.permissions, {feature.needs: WORKS}):
            plain = planning.plain_request(feature, plan.profile, "")
            short = replace(plain, max_tokens=TOUCH_TOKENS)
            request = planning.with_features(short, [(feature, 0)], plan.profile)
            # A server that ignores the request's kind of limit would never stop.
            reply = yield replace(request, tag=PROBE, hang_up_chunks=8 * TOUCH_TOKENS)
            kept = reply.finish_reason == "length" and reply.generated <= request.max_tokens
            bounded = kept or "length" not in feature.owns
            if (
                reply.outcome is Outcome.COMPLETED
                and bounded
                and not reply.malformed
                and reply.chunk_ms
            ):
                plan.feature_statuses[feature.name] = ACCEPTED


def trial(plan: Plan, feature: Feature) -> Waves:
    if not planning.obstacle(feature, plan.profile, plan.permissions, plan.feature_statuses):
        yield [_trial(plan, feature)]


def _trial(plan: Plan, feature: Feature) -> Session:
    word = codewords.draw(Random(f"{plan.seed}/features/{feature.name}"))
    steps = planning.trial_of(feature, plan.profile, word)
    request = next(steps)
    while not plan.max_tokens or request.max_tokens <= plan.max_tokens:
        try:
            request = steps.send((yield request))
        except StopIteration as end:
            plan.feature_statuses[feature.name] = end.value[0]
            return
