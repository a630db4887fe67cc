"""Which faults are new, which findings are one bug, and what the summary then says."""

import pytest

from repro.analysis.summary import Shrunk
from repro.core.request import CHAT
from repro.core.trace import Disconnect, Operation, Trace
from repro.hunt import duplicates, summary, traits, triage
from repro.hunt.corpus import Corpus
from repro.hunt.journal import Boot, name_for
from tests.unit.hunt.findings import fault, finding, journal_with

PREFIX, SCHEMA = ["a shared prefix"], ["`response_format`"]


@pytest.mark.parametrize(
    ("first", "second", "trigger", "more", "merged"),
    [
        ("divergence:cache", "wrong_answer:code word", PREFIX, {}, True),
        ("divergence:cache", "leak:code word", PREFIX, {"needs": ["--fast"]}, True),
        ("divergence:cache", "divergence:batch", PREFIX, {"trigger": ["requests at once"]}, False),
        ("divergence:cache", "crash:SIGSEGV", PREFIX, {}, False),
        ("crash:assertion:a", "crash:assertion:b", SCHEMA, {}, False),
        ("crash:assertion:a", "hang:silence", SCHEMA, {}, True),
        ("error:bad pattern", "error:bad grammar", SCHEMA, {}, True),
        ("error:bad pattern", "error:bad grammar", [], {}, False),
        ("conformance:JSON schema", "conformance:awkward schemas", SCHEMA, {}, True),
        ("conformance:JSON schema", "conformance:JSON mode", SCHEMA, {}, False),
        ("conformance:echo", "conformance:n", [], {}, False),
    ],
)
def test_two_findings_are_one_bug_if_trigger_and_flags_agree(first, second, trigger, more, merged):
    earlier, later = finding(first, trigger=trigger), finding(second, **{"trigger": trigger} | more)
    assert duplicates.original_of(journal_with(earlier, later), later) is (
        earlier if merged else None
    )


def test_one_bug_whose_scripts_ask_for_opposite_flags_is_one_finding_that_needs_neither():
    off = ["no prefix-caching"]
    first = finding("wrong_answer:code word", needs=off)
    second = finding("leak:another's code word", cured_by=off, trigger=[traits.VERY_SHORT])
    assert duplicates.original_of(journal := journal_with(first, second), second) is first
    duplicates.merge(second, first)
    assert first.needs == off  # Its own script is still run so.
    for arms in ([], off):
        assert first.applies_to(arms)
        assert triage.known_as(journal, second.fault, arms, []) is second


@pytest.mark.parametrize(
    ("signature", "more", "merged"),
    [
        ("divergence:cache", {"cured_by": ["no cache", "no drafts"], "trigger": PREFIX}, True),
        ("divergence:cache", {"cured_by": ["no drafts"], "needs": []}, False),
        ("divergence:generated", {"cured_by": ["no cache", "no drafts"]}, False),
        ("resource_leak:kv_cache", {"cured_by": ["no cache"]}, False),
    ],
)
def test_a_narrower_case_is_only_a_duplicate_with_the_same_signature(signature, more, merged):
    earlier, later = finding("divergence:cache", cured_by=["no cache"]), finding(signature, **more)
    assert (duplicates.original_of(journal_with(earlier, later), later) is earlier) == merged


@pytest.mark.parametrize(
    ("more", "finished", "merged"),
    [
        (["`tools`", "requests at once"], False, True),
        (["`tools`", "requests at once"], True, False),
        ([traits.LARGE_BATCH, "requests at once"], False, False),
    ],
)
def test_what_a_shrink_had_no_time_to_cut_does_not_set_a_finding_apart(more, finished, merged):
    known = finding("divergence:cache", trigger=PREFIX)
    shrunk = Shrunk(signature="", sentence="", verified=True, finished=finished)
    later = finding("divergence:batch", trigger=[*PREFIX, *more], shrunk=shrunk)
    assert (duplicates.original_of(journal_with(known, later), later) is known) == merged


@pytest.mark.parametrize(
    ("cures", "more", "merged"),
    [
        (["no cache"], {"cured_by": ["no cache"]}, True),
        (["no cache"], {"cured_by": ["no drafts"]}, False),
        (["no cache"], {"cured_by": ["no cache"], "trigger": [traits.LARGE_BATCH]}, False),
        (["no cache"], {"cured_by": ["no cache"], "trigger": ["`lora`"]}, False),
        ([], {}, False),
    ],
)
def test_wrong_replies_with_the_same_cures_are_one_bug_whichever_check_saw_them(
    cures, more, merged
):
    earlier = finding("divergence:cache", trigger=PREFIX, cured_by=cures)
    later = finding("wrong_answer:code word", **{"trigger": [traits.AT_ONCE]} | more)
    assert (duplicates.original_of(journal_with(earlier, later), later) is earlier) == merged


def test_a_crash_and_a_hang_with_the_same_cure_stay_apart_if_their_requests_differ():
    crash = finding("crash:illegal_memory", trigger=[traits.AT_ONCE], cured_by=["no async"])
    hang = finding("hang:no tokens", trigger=[traits.LONG_PROMPT], cured_by=["no async"])
    assert duplicates.original_of(journal_with(crash, hang), hang) is None


def test_findings_that_are_narrower_in_opposite_ways_stay_apart():
    plain = finding("hang:no tokens", needs=["--fp8"])
    for trigger in (PREFIX, SCHEMA):
        other = finding("hang:no tokens", trigger=trigger)
        assert duplicates.original_of(journal_with(plain, other), other) is None


def test_one_more_kind_of_wrong_reply_neither_ends_a_boot_nor_comes_before_exploring():
    known = finding("divergence:cache", cured_by=["no cache"])
    new = finding("wrong_answer:code word", status="waiting", flags_tried=False)
    journal = journal_with(known, new)
    assert triage.can_wait(journal, new) and "empty" in triage.ignored_in(journal, [])
    repeat = finding("divergence:cache", status="waiting", flags_tried=False)
    assert triage.urgency(journal, new) < triage.urgency(journal, repeat)
    known.status = "unconfirmed"
    assert not triage.can_wait(journal, new) and "empty" not in triage.ignored_in(journal, [])


def test_a_lapse_of_one_schema_keyword_hides_none_of_another():
    trigger = [*SCHEMA, "`pattern` in a schema"]
    lapse = finding("conformance:JSON schema", trigger=trigger, avoided=trigger)
    journal = journal_with(lapse)
    assert triage.known_as(journal, lapse.fault, [], [{*trigger, "`n`"}]) is lapse
    assert triage.known_as(journal, lapse.fault, [], [{*SCHEMA, "`enum` in a schema"}]) is None


def test_a_vague_signature_is_new_again_where_its_known_cause_is_absent():
    wrong = finding("divergence:cache", needs=["--fast"])
    dead = finding("crash:SIGSEGV", avoided=SCHEMA)
    journal = journal_with(wrong, dead, named := finding("crash:assertion:a", needs=["--fast"]))
    assert triage.known_as(journal, fault("divergence:cache"), ["--fast"], []) is wrong
    assert triage.known_as(journal, fault("divergence:cache"), [], []) is None
    assert triage.known_as(journal, fault("crash:SIGSEGV"), [], [{*SCHEMA, "`n`"}]) is dead
    assert triage.known_as(journal, fault("crash:SIGSEGV"), [], [{"`n`"}]) is None
    assert triage.known_as(journal, fault("crash:assertion:a"), [], []) is named
    dead.needs = ["--fast"]
    assert "crash:SIGSEGV" not in triage.ignored_in(journal, [])
    assert "crash:SIGSEGV" in triage.ignored_in(journal, ["--fast"])


def test_a_feature_that_fails_is_one_finding_whether_or_not_it_had_worked_before():
    journal = journal_with(known := finding("conformance:logprobs"))
    assert triage.known_as(journal, fault("protocol:logprobs"), [], []) is known


def test_a_crash_with_no_message_hides_none_that_has_one():
    journal = journal_with(finding("crash:port closed"))
    assert triage.known_as(journal, fault("crash:assertion:a"), [], []) is None


def test_an_unconfirmed_crash_is_not_avoided_while_it_has_tries_left():
    journal = journal_with(crash := finding("crash:SIGSEGV", status="unconfirmed", avoided=SCHEMA))
    assert triage.avoided_in(journal, []) == []
    crash.tries = triage.MOST_TRIES
    assert triage.avoided_in(journal, []) == [{*SCHEMA}]


def test_boots_that_tested_too_little_do_not_make_a_hunt_clean():
    journal = journal_with()
    journal.boots = [Boot(arms=[], ended=1, seconds=1, cases=500, doubt="most were refused")]
    result = summary.summarise(journal, Corpus())
    assert result.verdict == "inconclusive" and "most were refused" in result.sentence


def test_a_crash_that_comes_again_widens_what_is_avoided_but_never_to_everything():
    crash = finding("crash:SIGSEGV", avoided=["`pattern` in a schema", "`tools`", "sampling"])
    triage.note_sighting(crash, [{"`n`"}, {"`pattern` in a schema", "sampling"}])
    assert crash.avoided == ["`pattern` in a schema", "sampling"]
    triage.note_sighting(crash, [{"sampling"}])
    assert crash.avoided == ["`pattern` in a schema", "sampling"]


def test_traits_ignore_words_and_values():
    def asking(text, **more):
        body = {"messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": 3}
        return Operation(
            id=0, endpoint=CHAT, body=body | more, disconnect=(more and Disconnect(1)) or None
        )

    assert traits.of_trace(Trace.in_waves([[asking("a")], [asking("b")]])) == set()
    assert traits.of_trace(Trace.in_waves([[asking("a"), asking("a", top_k=3)]])) == {
        "`top_k`", "a disconnect", "a shared prefix", "requests at once",
    }  # fmt: skip


def test_a_finding_name_cannot_leave_its_folder():
    assert name_for(3, "error:../../etc <b>\n") == "03-error-etc-b"


@pytest.mark.parametrize(
    ("statuses", "cases", "verdict"),
    [
        ([], 500, "clean"),
        ([], 3, "inconclusive"),
        (["unconfirmed"], 500, "inconclusive"),
        (["waiting"], 500, "inconclusive"),
        (["confirmed", "duplicate", "unconfirmed"], 3, "fault"),
    ],
)
def test_only_a_confirmed_finding_is_a_fault_and_too_little_is_not_clean(statuses, cases, verdict):
    journal = journal_with(*(finding("crash:SIGSEGV", status=status) for status in statuses))
    journal.boots = [Boot(arms=[], ended=1, seconds=1, cases=cases)]
    result = summary.summarise(journal, Corpus())
    assert (result.verdict, len(result.faults)) == (verdict, statuses.count("confirmed"))
