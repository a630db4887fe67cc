"""The manual's commands parse and have the outcomes that it states, and its links work."""

import gzip
import json
import re
import runpy
import shlex
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

import click
import pytest

from repro.cli import main
from repro.runner.host import free_port
from tests.release.manual import PAGES, ROOT, blocks, commands
from tests.release.stand_ins import SERVER, environment
from tests.support.experiments import tally
from tests.support.running import answering, kinds, started
from tests.support.shrinking import TRIGGER

SHOWN = [(page.name, command) for page in PAGES for command in commands(page)]
# These need another machine, root, a checkout of a server, or a model that is not bundled.
ELSEWHERE = re.compile(r"ssh |sudo |journalctl|bisect|/vllm serve|hybrid.gguf|--model ~|--ray")
# The folders of earlier runs that commands name, each with the server that makes it.
EARLIER_RUNS = {
    "RUN": "vllm serve --port {port} --enable-prefix-caching",
    "nightly/first": f"{shlex.join(SERVER)} {{port}} --pause 0.05",
    **dict.fromkeys(("runs/monday", "runs/tuesday", "runs/wednesday"), "CMD {port}"),
}


@dataclass
class Result:
    output: str
    folder: Path  # The folder that the command wrote.

    @property
    def summary(self):
        return json.loads((self.folder / "summary.json").read_text())


def is_clean(result):
    assert result.summary["verdict"] == "clean"


def writes_junit(result):
    is_clean(result)
    suite = ElementTree.parse(result.folder.parent / "soak.xml")
    assert suite.find(".//testcase[@name='verdict']") is not None
    assert suite.find(".//failure") is None and suite.find(".//error") is None


def finds(*expected):
    def check(result):
        assert kinds(result.summary)[0] in expected

    return check


def writes_a_bug_report(result):
    assert result.summary["shrink"]["verified"]
    assert (result.folder / "reproducer.py").exists() and (result.folder / "issue.md").exists()


def explains(result):
    writes_a_bug_report(result)
    workaround = result.summary["workaround"]
    assert workaround.startswith("The crash does not occur") and workaround in result.output


def tells_the_arms_apart(result):
    assert result.summary["arms_differ"]
    assert sorted(faulted > 0 for faulted, _ in tally(result.summary).values()) == [False, True]


def crashes_in_arm_b(result):
    assert tally(result.summary) == {"a": (0, 1), "b": (1, 1)}


def pools_the_runs(result):
    assert [*tally(result.summary).values()] == [(0, 3)]


def beats_the_baseline(result):
    assert any(line.startswith("Better") for line in result.summary["baseline"]["details"])


def prints(words):
    def check(result):
        assert words in result.output

    return check


@dataclass
class Expected:
    pattern: str
    status: int
    check: Callable[[Result], None]
    # These are added to keep the command short. The last of a repeated option wins.
    options: str = "--seed 0 --tokens 1500"
    mark: pytest.MarkDecorator = field(default_factory=lambda: pytest.mark.nightly)


# The first whose pattern is in a command applies. The stand-in for `vllm` crashes when it is given
# `--enable-prefix-caching` or `--kv-cache-dtype`, and is healthy otherwise.
EXPECTED = [
    # A race takes many boots of the embedded engine, so these two run in full, for minutes.
    Expected("explain --defect", 1, explains, "--seed 0"),
    Expected("ab --defect", 1, tells_the_arms_apart, "--seed 0"),
    Expected("explain", 1, explains, "--seed 0 -- --enable-prefix-caching", pytest.mark.long),
    Expected("shrink", 1, writes_a_bug_report, "--boots 1 -- --enable-prefix-caching"),
    Expected("ab .*--flag", 1, tells_the_arms_apart, "--seed 0 --tokens 600 --boots 5"),
    # One boot for each arm shows that the arms were set up, and is too few for a verdict.
    Expected("ab .*--b ", 3, crashes_in_arm_b, "--seed 0 --tokens 600 --boots 1"),
    Expected("hunt .*--vary", 1, finds("crash"), "--seed 0 --duration 200s --ignore conformance"),
    Expected("hunt", 0, is_clean, "--seed 0 --duration 30s --ignore conformance"),
    Expected("replay ticket", 0, is_clean, ""),
    Expected("report", 0, pools_the_runs, ""),
    Expected("soak --defect unbounded-state-copy", 1, finds("crash"), "--seed 0 --tokens 20k"),
    Expected("soak --defect uncontained", 1, finds("crash", "error"), "--seed 0 --tokens 20k"),
    Expected("soak .*--check", 1, finds("brevity")),
    Expected("soak .*--baseline", 0, beats_the_baseline),
    Expected("soak .*--junit", 0, writes_junit),
    Expected("soak", 0, is_clean),
    Expected("watch", 0, is_clean, "--duration 3s"),
    Expected("scan", 1, prints("kern.log:1: xid"), ""),
    Expected("doctor", 0, prints("kernel log"), ""),
]


def expected_of(command):
    found = [each for each in EXPECTED if re.match(f"repro {each.pattern}", command)]
    assert found, f"Add the outcome of `{command}` to EXPECTED."
    return found[0]


RUNNABLE = [
    pytest.param(command, marks=expected_of(command).mark)
    for command in sorted({c for _, c in SHOWN if not ELSEWHERE.search(c)})
]


def shell(command, folder, **variables):
    return subprocess.run(
        ["bash", "-c", command],
        cwd=folder,
        env=environment(folder) | variables | {"BUGGY_SERVER": shlex.join(TRIGGER)},
        capture_output=True,
        text=True,
        timeout=1200,
    )


def furnish(folder):
    """The files that the commands name."""
    chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 60}
    (folder / "requests.jsonl").write_text(json.dumps(chat))
    (folder / "ticket.txt").write_text(
        f"curl localhost/v1/chat/completions -d '{json.dumps(chat)}'"
    )
    (folder / "gsm8k.jsonl").write_text('{"question": "1 + 1?", "answer": "#### 2"}')
    (folder / "kern.log").write_text("NVRM: Xid (PCI:0000:3b:00): 79, pid=1\n")
    (folder / "server.log.gz").write_bytes(gzip.compress(b"All is well.\n"))
    (folder / "llama.cpp").mkdir()
    for page in PAGES:
        for code in (*blocks(page, "python"), *blocks(page, "toml")):
            if named := re.match(r"# (\S+)\n", code):
                (folder / named[1]).write_text(code)


@pytest.mark.parametrize(("page", "command"), SHOWN)
def test_a_command_parses(tmp_path, monkeypatch, page, command):
    furnish(tmp_path)
    for name in (*EARLIER_RUNS, "hunts/vllm"):
        (tmp_path / name).mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    name, *words = shlex.split(re.sub(r"^(.*\| )?repro ", "", command))
    assert main.commands[name].make_context(name, words, click.Context(main)).command.name == name


def adapted(command, port):
    """Returns the command as it can run here, and the folder that it will write."""
    name, command = command.split()[1], re.sub(r"localhost:\d+", f"localhost:{port}", command)
    options, dashes, flags = command.partition(" -- ")
    options = re.sub(r"--gpus [\d,]+", "--gpus 0000:3b:00", options)  # An index needs a real GPU.
    if name in ("soak", "explain", "ab", "watch", "report", "hunt", "replay"):
        options += " --out out"
    added = expected_of(command).options
    return f"{options} {added}{dashes}{flags}", "RUN" if name == "shrink" else "out"


@pytest.mark.parametrize("command", RUNNABLE)
def test_a_command_has_its_stated_outcome(tmp_path, command):
    furnish(tmp_path)
    for run, launch in EARLIER_RUNS.items():
        if re.search(rf" {run}\b| {run.split('/')[0]}/\*", command):
            shell(
                f"repro soak --launch {shlex.quote(launch)} --seed 0 --tokens 1500 --out {run}",
                tmp_path,
            )
    port, expected = free_port(), expected_of(command)
    line, folder = adapted(command, port)
    attached = "--url" in command and "--launch" not in command
    with started(*SERVER, port) if attached else started("true") as server:
        if attached:
            answering(port, server)
            (tmp_path / "container.pid").write_text(str(server.pid))
            (tmp_path / "container.log").touch()
        done = shell(line, tmp_path, COMPOSE_PORT=str(port))
    assert (done.returncode, done.stderr) == (expected.status, ""), done.stdout
    expected.check(Result(done.stdout, tmp_path / folder))
    assert (tmp_path / "container.pid").exists() == attached


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    titles = re.findall(r"^#+ (.*)", prose, re.M)
    return {"", *(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_the_readme_lists_the_page(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)
    listed = f"({page.relative_to(ROOT)})" in (ROOT / "README.md").read_text()
    assert listed or page.name == "README.md"


def test_the_reference_pages_are_what_the_code_gives():
    pages = runpy.run_path(str(ROOT / "docs/reference/generate.py"))["pages"]()
    stale = [path.name for path, text in pages.items() if path.read_text() != text]
    assert pages and not stale, "Run `make docs`."
