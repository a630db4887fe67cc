"""`repro hunt` on a server with three crashes, of which the first comes within seconds."""

import json
import signal

import psutil
import pytest

from repro.hunt import corpus, journal
from tests.support.cli import invoke
from tests.support.mock_servers.trigger_server import UNUSUAL
from tests.support.running import all_gone, finish, repro, until
from tests.support.shrinking import command, launch, status_on

VARIED = ("--vary=--enable-reuse", "--vary=--broken")
HUNT = ("hunt", *launch("hunted"), *VARIED, "--ignore", "conformance", "--seed", 0)
BIAS, REUSE, MUTANT = "the bias has no table", "the slot cannot", "that field was never finished"


def settled(folder, words):
    findings = journal.read(folder).findings if journal.is_hunt(folder) else []
    return any(words in each.fault.signature and each.flags_tried for each in findings)


def replayed(hunt, out, *arguments):
    with repro("replay", hunt, *launch("repeat"), "--out", out, *arguments) as process:
        output = process.communicate(timeout=240)[0]
    return process.returncode, json.loads((out / "summary.json").read_text()), output


@pytest.mark.long
def test_a_killed_hunt_resumes_and_gives_each_bug_once(tmp_path, opened):
    out = tmp_path / "hunt"
    with repro(*HUNT, "--out", out) as process:
        until(lambda: settled(out, BIAS), process, 300)
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    psutil.wait_procs(children, timeout=60)
    assert all_gone(children)
    with repro(*HUNT, "--out", out, "--workers", 2) as process:
        until(lambda: settled(out, REUSE) and settled(out, MUTANT), process, 900)
        process.send_signal(signal.SIGINT)
        status, summary, output = finish(process, out)
    assert status == 1 and "3 bugs confirmed, 3 serious" in summary["sentence"], output
    bias, reuse, mutant = (
        next(each for each in summary["findings"] if words in each["signature"])
        for words in (BIAS, REUSE, MUTANT)
    )
    assert bias["trigger"] == ["`logit_bias`"] and bias["flags"].startswith("It needs no flag")
    assert len(mutant["trigger"]) == 1 and mutant["trigger"][0].strip("`") in UNUSUAL
    assert reuse["flags"] == "It needs `--enable-reuse`."
    assert [fault["kind"] for fault in summary["faults"]] == ["crash"] * 3
    folder = out / reuse["folder"]
    assert (status_on(folder, "hunted", "--enable-reuse"), status_on(folder, "hunted")) == (1, 0)
    assert "without `--enable-reuse` | 0 of 2" in (folder / "issue.md").read_text()
    assert not (out / "boots").exists()
    assert opened(out).locator("a", has_text="Script").count() == 3

    assert command("report", out)[:2] == (1, summary)

    # The new version has mended two of them.
    status, again, output = replayed(out, tmp_path / "new", *VARIED)
    states = {each["name"]: each["state"] for each in again["findings"]}
    assert status == 1, output
    assert states == {bias["name"]: "fixed", mutant["name"]: "fixed", reuse["name"]: "still there"}
    status, _, output = replayed(out, tmp_path / "unvaried")
    assert status == 3 and "Give it with --vary" in output

    later = tmp_path / "later"
    with repro(
        "hunt", *launch("healthy"), "--corpus", out, "--duration", "1s", "--out", later
    ) as p:
        assert finish(p, later)[1]["faults"] == []
    cases = [{json.dumps(str(e.case)) for e in corpus.read(each).entries} for each in (out, later)]
    assert cases[0] <= cases[1]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--url", "http://127.0.0.1:9"), "add --stress"),
        (("--url", "http://127.0.0.1:9", "--stress", "--vary=--x"), "--vary needs a server"),
        (("--url", "http://127.0.0.1:9", "--stress", "--workers", 2), "a server for each"),
        ((*launch("healthy"), "--vary=--x '"), "cannot be read"),
        ((*launch("healthy"), "--corpus", "."), "Cannot read the corpus"),
    ],
)
def test_a_mistake_is_named_before_anything_is_started(tmp_path, arguments, words):
    result = invoke("hunt", *arguments, "--out", tmp_path / "hunt")
    assert result.exit_code == 2 and words in result.output
    assert not (tmp_path / "hunt").exists()


def test_a_server_that_does_not_start_ends_the_hunt_with_its_words(tmp_path):
    with repro("hunt", *launch("healthy", "--broken"), "--out", tmp_path) as process:
        output = process.communicate(timeout=120)[0]
    assert process.returncode == 2 and "there is no flag --broken" in output
