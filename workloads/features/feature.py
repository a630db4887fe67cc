"""The fields with which a module describes a feature: how to use it, and how to judge it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from functools import partial

from repro.core.profile import Profile
from repro.core.reply import Reply
from repro.core.request import Json, Request
from repro.workloads.features.trial import IGNORED, Trial, accepts_each
from repro.workloads.kit import probes

Way = Callable[[Request], Request]
"""One way to add the feature to a plain request."""

Ways = Callable[[Profile], Sequence[Way] | str]
"""The ways that suit a server, or the reason why there is none."""

Rule = Callable[[Json, Reply], str | None]
"""Takes a body and its reply. It returns what is wrong, "" if the reply visibly kept the rule, or
None if the reply does not tell. Reproducers copy it, so it uses only the standard library."""


class Group(IntEnum):
    REPLIES = auto()
    SAMPLING = auto()
    LENGTH = auto()
    MESSAGES = auto()
    TOOLS = auto()
    STRUCTURED_OUTPUT = auto()
    ENDPOINTS = auto()
    STATE = auto()


class Risk(Enum):
    NONE = auto()
    STRESS = auto()  # It could harm a server that others use, so gentle traffic leaves it out.
    OWNER = auto()  # It changes the server's state, so only one that we launched gets it.


@dataclass(frozen=True)
class Feature:
    name: str  # It is part of signatures, so it must never change.
    group: Group
    ways: Ways
    # It tells whether the feature takes effect. It is given a plain request, and that request with
    # the feature added in each way. Reproducers copy it, so it uses only the standard library.
    trial: Callable[[Json, list[Json]], Trial] = accepts_each
    rule: Rule | None = None  # Every reply is held to it.
    violated: str = IGNORED  # The feature's status if its trial breaks the rule.

    raw: bool = False  # It is added to a raw completion, and not to a chat.
    needs: str = ""  # It is only tried once this other feature works.
    risk: Risk = Risk.NONE
    lethal: bool = False  # It is known to kill some servers, so it comes late in a round.
    # The API promises its effect. Otherwise a server may ignore it, and that is no fault.
    promised: bool = True
    refusal: str = ""  # A 5xx that matches this pattern is an honest refusal too.
    in_cache_key: bool = False  # Its trial shows whether the prefix cache tells its uses apart.

    # These say how it combines with others.
    combines: bool = True
    owns: tuple[str, ...] = ()  # Two features that own the same part of a request do not combine.
    only_with: tuple[str, ...] | None = None  # It combines with these features and no others.
    steers: bool = False  # A reply with it may rightly be empty, repetitive or wrong.
    costly: bool = False  # It may rightly hold up its neighbours, as loading a model does.
    cacheable: bool = True  # A repeat of a request with it should hit the prefix cache.

    def goes_with(self, other: "Feature") -> bool:
        allowed = all(
            one.only_with is None or two.name in one.only_with
            for one, two in ((self, other), (other, self))
        )
        return allowed and self.raw == other.raw and not {*self.owns} & {*other.owns}


def setting(*variants: Json) -> Ways:
    """For a feature that is only a matter of body fields."""
    return lambda _: [partial(probes.with_params, params=fields) for fields in variants]


def sampling(*variants: Json) -> Ways:
    """For fields that only act when tokens are drawn at random."""
    return setting(*({"temperature": 0.9, "seed": 7, **fields} for fields in variants))


def in_chats(*ways: Way) -> Ways:
    return lambda profile: ways if profile.chat else "the server takes no chats"


def unchanged(_: Profile) -> list[Way]:
    """For a promise about every reply, which no field asks for."""
    return [lambda request: request]
