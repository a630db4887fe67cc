"""Whose tokens the server has counted between two canaries."""

from repro.core.exchange import Exchange, ForeignTrafficDetector
from repro.core.reply import Outcome, Reply
from repro.core.request import CANARY, Request

ABANDONED = Exchange(0, "cancel", Request(max_tokens=3000), Reply(outcome=Outcome.CANCELLED), 0)


def canary(counted, running=0):
    reply = Reply(outcome=Outcome.COMPLETED, completion_tokens=32)
    before, after = ({"generated_tokens": n, "running": running} for n in (counted - 32, counted))
    request = Request(max_tokens=32, tag=CANARY)
    return Exchange(0, "canary", request, reply, 0, completed=True, before=before, after=after)


def sightings(*exchanges):
    return list(map(ForeignTrafficDetector().feed, exchanges))


def test_our_abandoned_request_may_be_counted_after_the_next_canary():
    assert not any(sightings(canary(32), ABANDONED, canary(64, running=1), canary(3096)))


def test_a_request_that_the_server_dropped_excuses_no_later_tokens():
    assert sightings(canary(32), ABANDONED, canary(64), canary(3096))[-2:] == [False, True]


def test_other_traffic_is_forgotten_even_if_the_server_never_looks_idle():
    canaries = (canary(counted, running=1) for counted in (32, 900, 932, 964))
    assert sightings(*canaries) == [False, True, True, False]
