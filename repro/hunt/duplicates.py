"""Decides which confirmed findings are one bug.

The cause cannot be seen from outside the server. What can be seen is what a script needs: the
traits of its requests, and the flags without which it passes.
"""

from repro.analysis.checks.registry import FATAL
from repro.analysis.faults.listing import Fault
from repro.hunt.configurations import OFF
from repro.hunt.journal import Finding, Journal
from repro.hunt.traits import AT_ONCE, COMMON, LARGE_BATCH, LONG_PROMPT, SHARED_PREFIX, VERY_SHORT
from repro.hunt.triage import WRONG_REPLIES, is_mild, says_little
from repro.workloads.features import by_name

# A script may have these traits because the bug needs them, or just to bring it on sooner.
CIRCUMSTANCES = {*COMMON, SHARED_PREFIX, LONG_PROMPT}
# In a script for a wrong reply, these only tell how the check put its prompt.
OF_THE_CHECK = {*COMMON - {AT_ONCE}, "a list as the prompt", "a message of the role `assistant`"}


def original_of(journal: Journal, finding: Finding) -> Finding | None:
    """Returns the earlier finding that this one is a duplicate of."""
    settled = (f for f in journal.having("confirmed") if f.flags_tried and f is not finding)
    return next((other for other in settled if _are_one(other, finding)), None)


def merge(finding: Finding, original: Finding) -> None:
    """The bug needs only the flags that both scripts need."""
    finding.status, finding.duplicate_of = "duplicate", original.name
    unshared = {arm for arm, _ in original.conditions.items() ^ finding.conditions.items()}
    original.spare, finding.spare = sorted({*original.spare, *unshared}), sorted(unshared)


def _are_one(one: Finding, other: Finding) -> bool:
    if not _may_share_a_cause(one, other) or _sets_apart(one, other) or _sets_apart(other, one):
        return False
    # The circumstances of a wrong reply are those that its check compares, so the cures say more.
    has_same_cures = _is_wrong_reply(one) and bool(_flags(one)) and _flags(one) == _flags(other)
    return has_same_cures or _explains(one, other) or _explains(other, one)


def _may_share_a_cause(one: Finding, other: Finding) -> bool:
    if _family(one.fault) != _family(other.fault):
        return False
    # Two messages of a dying server are two bugs, but two errors may be one lack of handling.
    is_one_lapse = is_mild(one.fault) and bool(_traits(one) - CIRCUMSTANCES)
    return says_little(one.fault) or says_little(other.fault) or is_one_lapse


def _family(fault: Fault) -> str:
    """One bug can show in several ways within a family."""
    if fault.kind in WRONG_REPLIES:
        return "wrong reply"
    if fault.kind == "error":
        return "failed request"
    if fault.kind in FATAL:
        return "lost server"
    feature = by_name().get(fault.signature.partition(":")[2]) if is_mild(fault) else None
    return feature.rule.__name__ if feature and feature.rule else fault.signature


def _is_wrong_reply(finding: Finding) -> bool:
    return finding.fault.kind in WRONG_REPLIES


def _traits(finding: Finding) -> set[str]:
    """A shrink makes any prompt very short that it can, so that is no trait of the bug."""
    return {*finding.trigger} - {VERY_SHORT} - (OF_THE_CHECK if _is_wrong_reply(finding) else set())


def _sets_apart(finding: Finding, other: Finding) -> bool:
    """Whether its script needs a kind of request that the other's does without."""
    more = _traits(finding) - _traits(other) - CIRCUMSTANCES
    if _is_wrong_reply(finding) and finding.shrunk and not finding.shrunk.finished:
        return LARGE_BATCH in more  # A shrink cuts the batch first, and had no time for the rest.
    return bool(more)


def _flags(finding: Finding) -> set[str]:
    """The arms that cure it, and those that it needs, unless they switch a feature off.

    A feature changes which memory a request gets, so a script may need it off by chance.
    """
    return {arm for arm, on in finding.conditions.items() if not (on and arm.startswith(OFF))}


def _explains(wide: Finding, narrow: Finding) -> bool:
    """Whether the narrow script holds all that the wide one needs, and may just be more fragile."""
    needs, has = (_traits(each) | _flags(each) for each in (wide, narrow))
    # A bug that gives wrong replies under any flags gives them to several checks.
    is_everywhere = _is_wrong_reply(wide) and not (_flags(wide) or wide.flags_unsure)
    shows_alike = wide.fault.signature == narrow.fault.signature
    return needs == has or (needs < has and (shows_alike or is_everywhere))
