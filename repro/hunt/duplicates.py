"""Decides which confirmed findings are one bug, by their symptoms, triggers and flags."""

from repro.analysis.checks.registry import FATAL
from repro.analysis.faults.listing import Fault
from repro.hunt.configurations import OFF
from repro.hunt.journal import Finding, Journal
from repro.hunt.traits import COMMON, LARGE_BATCH, SHARED_PREFIX, VERY_SHORT
from repro.hunt.triage import WRONG_REPLIES, is_mild, says_little
from repro.workloads.features import by_name

# Shrinking makes any prompt very short that it can. The others only say how a check happened to
# put a prompt, or to get a reply that is long enough to compare.
INCIDENTAL = {
    VERY_SHORT, "a list as the prompt", "a message of the role `assistant`", "`min_tokens`",
    "`ignore_eos`", "`chat_template_kwargs`", "`reasoning_effort`",
}  # fmt: skip


def original_of(journal: Journal, finding: Finding) -> Finding | None:
    """Returns the earlier finding that this one is a duplicate of."""
    settled = (f for f in journal.having("confirmed") if f.flags_tried and f is not finding)
    return next((other for other in settled if _are_one(other, finding)), None)


def merge(finding: Finding, original: Finding) -> None:
    """The bug needs only the flags that both scripts need."""
    finding.status, finding.duplicate_of = "duplicate", original.name
    unshared = {arm for arm, _ in original.conditions.items() ^ finding.conditions.items()}
    original.spare, finding.spare = sorted({*original.spare, *unshared}), sorted(unshared)


def _family(fault: Fault) -> str | None:
    """One bug can show in several ways within a family. Other faults only match by signature."""
    if fault.kind == "error":
        return "failed request"
    if fault.kind in FATAL:
        return "lost server"
    if is_mild(fault) and (feature := by_name().get(fault.signature.partition(":")[2])):
        return feature.rule and feature.rule.__name__
    return None


def _trigger(finding: Finding) -> set[str]:
    return {*finding.trigger} - (
        INCIDENTAL if finding.fault.kind in WRONG_REPLIES else {VERY_SHORT}
    )


def _flags(finding: Finding, other: Finding) -> set[tuple[str, bool]]:
    """The arms that must be on or off, without those that only one of two scripts asks for.

    A feature changes which memory a request gets, so one script may need it off although the bug
    does not. That is assumed if the other script fails with the feature on.
    """
    spare = {arm for arm in {*finding.needs} ^ {*other.needs} if arm.startswith(OFF)}
    return {flag for flag in finding.conditions.items() if flag[0] not in spare}


def _is_a_case_of(narrow: Finding, wide: Finding) -> bool:
    """Whether one has the other's trigger and flags, and what it has beyond them proves nothing."""
    triggers, flags = (
        (_trigger(narrow), _trigger(wide)),
        (_flags(narrow, wide), _flags(wide, narrow)),
    )
    if not (triggers[1] <= triggers[0] and flags[1] <= flags[0]):
        return False
    more = triggers[0] - triggers[1]
    if narrow.fault.kind in WRONG_REPLIES and narrow.shrunk and not narrow.shrunk.finished:
        return LARGE_BATCH not in more  # The rest may only be what there was no time to cut.
    if narrow.fault.signature == wide.fault.signature:
        return more <= COMMON | {SHARED_PREFIX, "a long prompt"}
    # A bug that needs no flag shows in other ways too, and there a feature may bring it out.
    return more <= {SHARED_PREFIX} and (flags[0] == flags[1] or not flags[1])


def _are_one(one: Finding, other: Finding) -> bool:
    is_vague = one.fault.signature == other.fault.signature and says_little(one.fault)
    if is_vague or {one.fault.kind, other.fault.kind} <= {*WRONG_REPLIES}:
        return _is_a_case_of(one, other) or _is_a_case_of(other, one)
    triggers, flags = (_trigger(one), _trigger(other)), (_flags(one, other), _flags(other, one))
    family = _family(one.fault)
    if not family or family != _family(other.fault):
        return False
    if triggers[0] != triggers[1] or flags[0] != flags[1]:
        return False
    # Two messages of a dying server are two bugs, but two errors may be one lack of handling.
    is_one_lapse = is_mild(one.fault) and bool(triggers[0] - COMMON)
    return says_little(one.fault) or says_little(other.fault) or is_one_lapse
