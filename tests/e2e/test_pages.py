"""Reports in a real browser."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from repro.analysis.privacy import Redactor
from repro.core.events import FatalLine, LogTail, Note, Ready, Sample, ServerExited, Xid
from repro.core.options import Options
from repro.core.record import Ended, RunInfo, Started
from repro.core.reply import Outcome, Reply
from repro.core.request import Request
from repro.experiments.verdicts.experiment import judge_together
from repro.experiments.verdicts.page import publish
from repro.experiments.verdicts.trials import trial_of
from repro.monitors import xid
from repro.reporting import build, judge_again
from repro.runner.recorder import Recorder
from tests.support.silent_faults import recorded_run

DAY = 86_400


def write(folder, items, **options):
    flags = {"block_size": 528, "prefill_chunk": 8192, "max_context": 131_072}
    info = RunInfo(
        version="0",
        command="soak",
        started_at="",
        origin=0,
        flags=flags,
        options=Options(**options),
    )
    recorder = Recorder(folder, info, Redactor())
    for item in sorted([Ready("", t=0), *items], key=lambda item: item.t):
        recorder.add(item)
    recorder.close()
    return build(folder)


def exchange(number, t, **reply):
    links = {"workload": "agent", "conversation": number, "parent": None, "kept": 0}
    request = Request(max_tokens=300)
    usual = {"outcome": Outcome.COMPLETED, "text": "Fine.", "finish_reason": "stop"}
    counts = {"prompt_tokens": 50 + number * 37 % 90_000, "chunk_ms": [9 + number % 900, 950, 990]}
    yield Started(id=number, t=t, boot=1, request=request, same_tools=False, **links)
    yield Ended(id=number, t=t + 1, reply=Reply(**usual | counts | reply))


def luminance(colour):
    return sum(map(int, re.findall(r"\d+", colour)[:3])) / 765


def test_a_divergence_shows_both_replies_in_light_and_dark_and_on_a_phone(tmp_path, opened):
    with ThreadPoolExecutor() as pool:  # Playwright's event loop is running in this thread.
        pool.submit(recorded_run, tmp_path, "hit on the prompt").result()
    sides = build(tmp_path).faults[0].reply_diff
    page = opened(tmp_path)
    assert page.locator("h2").all_inner_texts()[:3] == [
        "How sure", "What to do next", "The evidence",
    ]  # fmt: skip
    rows = [row.split("\t") for row in page.locator(".tokens tr").all_inner_texts()[1:]]
    assert [row[1].replace("·", " ").strip("\n") for row in rows] == sides.subject.tokens
    assert [row[3].replace("·", " ").strip("\n") for row in rows] == sides.reference.tokens
    assert page.locator(".tokens .bar.over").count() and "`" not in page.inner_text("body")
    assert "protocol/structured" in page.inner_text("h2:text('What was not checked') + table")
    for scheme, dark in (("light", False), ("dark", True)):
        style = opened(tmp_path, scheme, 400).evaluate("({...getComputedStyle(document.body)})")
        ground, ink = luminance(style["backgroundColor"]), luminance(style["color"])
        assert (ground < 0.2, ink > 0.8) == (dark, dark)


@pytest.mark.parametrize(("code", "side"), [(31, "software"), (79, "hardware")])
def test_an_xid_is_put_in_words_and_decides_the_next_step(tmp_path, opened, code, side):
    data = {"xid": code, "pci": "0000:3b:00", "owner": "ours", "meaning": xid.explain(code)}
    echo = Xid("Xid 43", **data | {"xid": 43}, source="kernel", t=4.9)
    death = ServerExited("Killed.", how="SIGABRT", source="process", t=6)
    write(tmp_path, [*exchange(1, 1), echo, Xid("Xid", **data, source="kernel", t=5), death])
    page = opened(tmp_path)
    assert f"{xid.look_up(code).meaning}. It usually points to {side}" in page.inner_text(".box")
    assert ("repro shrink" in page.inner_text("body")) == (side == "software")


@pytest.mark.long
def test_several_runs_link_to_each_other(tmp_path, opened):
    for name in ("a", "b"):
        write(tmp_path / name, [*exchange(1, 1), ServerExited("Gone.", source="process", t=3)])
    trials = [trial_of(*judge_again(run)) for run in [tmp_path / "a", tmp_path / "b"]]
    publish(tmp_path / "both", judge_together(trials, tmp_path / "both", ()))
    page = opened(tmp_path / "both")
    page.locator("a.boot").first.click()
    assert page.inner_text("h1").startswith("The server crashed")


@pytest.mark.nightly
def test_a_day_of_faults_and_noise_stays_under_3_mb_with_every_chart(tmp_path, opened):
    items = []
    for t in range(DAY):
        items.append(Sample("traffic", {"generated": 80 * t, "in_flight": t % 9}, t=t))
        counters = {"drafted": 60 * t, "accepted": 40 * t, "kv_usage": t % 7 / 9}
        items.append(Sample("metrics", counters, t=t))
        items.append(Sample("process", {"memory_mib": 9000 + t % 13}, t=t))
        gpu = {"utilisation": t % 97, "memory_mib": 70_000 + t % 11}
        items += [Sample("gpu", gpu, f"0000:{n}:00", t) for n in range(8 * (t % 5 == 0))]
        items += exchange(t, t) if t % 4 == 0 else ()
    for n, t in enumerate(range(1000, DAY, 900)):
        noise = f"{chr(65 + n % 26)}{chr(65 + n // 26)} {'<&>' * 330}"
        items += [
            FatalLine(noise, cause="assertion", deadly=True, rank=3, source="log", t=t + s / 99)
            for s in range(70)
        ]
        items.append(LogTail("\n".join([noise] * 120), t=t + 1))
        items.append(Note(noise, t=t + 400))
    summary = write(tmp_path, items, keep_going=True)
    assert len(summary.faults) > 90 and (tmp_path / "report.html").stat().st_size < 3e6
    drawn = " ".join(opened(tmp_path).locator("svg text").all_text_contents())
    for title in (
        "Draft tokens accepted",
        "TTFT",
        "GPU memory",
        "cache block, 528",
        "context limit",
    ):
        assert title in drawn
