"""`repro replay`: the same requests, the same overlap, and whether the same fault comes back."""

import json
import shlex

import pytest

from repro.core.exchange import exchanges_to_resend
from repro.core.record import Record
from tests.support import mocks
from tests.support.running import soak
from tests.support.shrinking import command, faulty_run, launch, reproducer, serving

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def crashed(tmp_path_factory):
    faulty_run(folder := tmp_path_factory.mktemp("crashed"), "tokens")
    return folder


def sent(folder):
    """Each request, with the number that had ended when it began."""
    exchanges = list(exchanges_to_resend(Record(folder)))
    return [
        (each.request, sum(other.ended < each.began for other in exchanges))
        for each in exchanges
        if each.workload != "preflight"
    ]


@pytest.mark.nightly
def test_order_overlap_and_cancel_points_are_kept(tmp_path):
    soak(run := tmp_path / "run", *mocks.launch("healthy"), "--workload", "cancel,churn")
    status, summary, _ = command("replay", run, *mocks.launch("healthy"), out=tmp_path / "again")
    before, after = sent(run), sent(tmp_path / "again")
    assert (status, summary["replay"]) == (0, {"expected": None, "came_back": False})
    assert [request for request, _ in after] == [request for request, _ in before]
    assert all(now >= then for (_, now), (_, then) in zip(after, before, strict=True))
    assert sum(bool(r.hang_up_chunks or r.hang_up_ms) for r, _ in after) > 20
    assert summary["exposure"]["peak_concurrency"] > 8


def test_the_same_fault_another_and_none_are_told_apart(crashed, tmp_path):
    status, summary, _ = command("replay", crashed, *launch("tokens"), out=tmp_path / "same")
    assert status == 1 and summary["sentence"].startswith("The same crash came back.")
    status, summary, _ = command("replay", crashed, *launch("two bugs"), out=tmp_path / "other")
    assert (status, summary["replay"]["came_back"]) == (1, False)
    assert "another fault showed" in summary["sentence"]
    with serving("healthy") as url:
        status, summary, _ = command("replay", crashed, "--url", url, out=tmp_path / "fixed")
    assert status == 0 and summary["sentence"].startswith("The crash did not come back.")


@pytest.mark.nightly
def test_boots_give_the_rate_and_resume(crashed, tmp_path):
    status, summary, _ = command(
        "replay", crashed, *launch("tokens"), "--boots", 2, out=tmp_path / "a"
    )
    assert status == 1 and "came back in 2 of 2 boots" in summary["sentence"]
    for boots in (2, 3):
        status, summary, _ = command(
            "replay", crashed, *launch("healthy"), "--boots", boots, out=tmp_path / "b"
        )
        assert status == 0 and f"came back in 0 of {boots} boots" in summary["sentence"]
    assert len(list((tmp_path / "b" / "boots").iterdir())) == 3
    assert command("report", tmp_path / "b")[1] == summary


def test_a_pasted_command_goes_to_our_server_and_shrinks(tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "What is in the box?"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "A hat."},
    ]
    body = shlex.quote(json.dumps({"model": "theirs", "messages": messages}))
    ticket, run = tmp_path / "ticket.txt", tmp_path / "run"
    ticket.write_text(
        "It dies on this:\n\ncurl https://theirs.invalid/v1/chat/completions \\\n"
        f"  -H 'Authorization: Bearer their-own-key' -d {body}\n"
    )

    status, summary, _ = command("replay", ticket, *launch("tool result"), out=run)
    assert status == 1 and summary["sentence"].startswith("It reproduced at the first try.")
    assert not any(b"their-own-key" in path.read_bytes() for path in run.iterdir())

    _, summary, _ = command("shrink", run, *launch("tool result"), "--boots", 1)
    assert (summary["shrink"]["verified"], summary["shrink"]["requests"]) == (True, 1)
    with serving("healthy") as url:
        assert reproducer(run, url)[0] == 0


def test_a_ticket_that_needs_a_second_try_gets_it_before_the_preflight_meets_its_fault(tmp_path):
    body = json.dumps({"messages": [{"role": "user", "content": "Send this twice."}]})
    (ticket := tmp_path / "ticket.json").write_text(body)
    _, summary, _ = command(
        "replay", ticket, *launch("repeat", "--enable-reuse"), out=tmp_path / "run"
    )
    assert summary["sentence"].startswith("It reproduced when it was repeated on a warm cache.")
