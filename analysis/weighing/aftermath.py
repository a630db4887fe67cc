"""After a fault that the server outlives: does it repeat, and whom does it harm?"""

from collections.abc import Callable
from enum import StrEnum

from msgspec import Struct

from analysis.exchanges import Exchange
from analysis.weighing.inquiry import Inquiry, Probe, again, uncached
from workloads.kit import probes
from workloads.types import Profile

TRIES = 3
Shows = Callable[[Exchange], bool]
"""Whether an exchange has the fault's symptom."""


class Scope(StrEnum):
    REQUEST = "request"
    CONVERSATION = "conversation"  # It lies in the cached prefix.
    EVERYONE = "everyone"


class Aftermath(Struct):
    scope: Scope | None = None
    tries: int = 0  # Of the same request, alone.
    repeats: int = 0

    @property
    def words(self) -> str:
        reach = {
            None: "",
            Scope.REQUEST: "Other requests are unharmed.",
            Scope.CONVERSATION: "It stays with this conversation's cache: uncached, all is well.",
            Scope.EVERYONE: "It harms every client: a fresh request shows it too.",
        }[self.scope]
        if not self.tries:
            return reach
        if not self.repeats:
            return f"Sent again alone, it showed in 0 of {self.tries} tries. {reach}".rstrip()
        count = f"{self.repeats} of {self.tries} tries, sent again alone"
        often = "repeats every time" if self.repeats == self.tries else "is intermittent"
        return f"It {often} ({count}). {reach}".rstrip()


def follow_up(subject: Exchange, shows: Shows, profile: Profile, found: Aftermath) -> Inquiry:
    """Fills in `found` as it goes, since the server may not last to the end."""
    for attempt in range(TRIES):
        (retry,) = yield Probe(f"the same again, {attempt + 1}", [again(subject)])
        found.tries += 1
        found.repeats += shows(retry)
    cold = None
    if found.repeats:
        (cold,) = yield Probe("uncached", [uncached(subject, profile, TRIES)])
    harmed = 0
    for number, canary in enumerate(probes.canaries(profile), 1):
        (fresh,) = yield Probe(f"canary {number}", [canary])
        harmed += shows(fresh)
    if harmed > 1:
        found.scope = Scope.EVERYONE
    elif found.repeats == TRIES and cold and not shows(cold) and not subject.request.cold:
        found.scope = Scope.CONVERSATION
    else:
        found.scope = Scope.REQUEST
