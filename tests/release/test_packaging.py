"""The project as users install it, run from a directory that is not the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.release.manual import ROOT
from tests.shrinking.commands import launch

pytestmark = pytest.mark.long
PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the working tree, so that what is not yet committed is tested too."""
    folder = tmp_path_factory.mktemp("source")
    listed = ("git", "ls-files", "--cached", "--others", "--exclude-standard")
    found = subprocess.run(listed, cwd=ROOT, capture_output=True, text=True)
    if found.returncode:
        pytest.skip("this is no git checkout")
    for name in (name for name in found.stdout.splitlines() if (ROOT / name).exists()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    commit = "git init -q; git add -A; git -c user.name=test -c user.email= commit -qm Source"
    subprocess.run(commit, shell=True, cwd=folder, check=True)
    return folder


def install(what, folder, without=()):
    """Into a new environment. It borrows the dependencies, but not the editable install."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(("__editable__", "repro_soak", *without)):
            (packages / entry.name).symlink_to(entry)
    subprocess.run([folder / "bin/python", *PIP[1:], "install", *OFFLINE, what], check=True)
    (elsewhere := folder / "elsewhere").mkdir()
    for name in ("analysis", "monitors", "workloads"):
        (elsewhere / f"{name}.py").write_text("raise SystemExit('a stranger was imported')")
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*words, program="repro"):
        command = [folder / "bin" / program, *map(str, words)]
        return subprocess.run(command, cwd=elsewhere, env=variables, capture_output=True, text=True)

    return run


def explains(run, out):
    done = run("explain", *launch("repeat", "--enable-reuse"), "--seed", 0, "--out", out)
    assert done.returncode == 1 and "does not occur without `--enable-reuse`" in done.stdout, done
    return {"report.html", "reproducer.py", "issue.md"} <= {path.name for path in out.iterdir()}


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_install_soaks_its_own_engine_and_explains(source, tmp_path, way):
    what = f"git+file://{source}"
    if way == "wheel":
        subprocess.run([*PIP, "wheel", *OFFLINE, "-w", tmp_path, source], check=True)
        (what,) = tmp_path.glob("*.whl")
    run = install(what, tmp_path / "env")
    assert str(tmp_path) in run("-c", "import repro; print(repro)", program="python").stdout
    done = run("soak", "--defect", "unbounded-state-copy", "--seed", 0, "--out", tmp_path / "run")
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert (done.returncode, summary["faults"][0]["kind"]) == (1, "crash")
    assert explains(run, tmp_path / "explained")


def test_the_harness_alone_does_all_but_start_the_engine(source, tmp_path):
    lines = (source / "requirements/engine.txt").read_text().splitlines()
    engine = [line.partition(">")[0] for line in lines if not line.startswith("#")]
    run, out = install(source, tmp_path / "env", engine), tmp_path / "explained"
    assert "No module named 'torch'" in run("-c", "import torch", program="python").stderr
    assert explains(run, out)
    (log := tmp_path / "kern.log").write_text("NVRM: Xid (PCI:0000:3b:00): 79, pid=1\n")
    assert [run("report", out).returncode, run("scan", log).returncode] == [1, 1]
    assert run("doctor").returncode == run("serve", "--list-defects").returncode == 0
    code = f"import repro.api as api; print(len(api.load({str(out)!r}).requests()))"
    assert int(run("-c", code, program="python").stdout) > 1
    for command in ("soak", "serve", "selftest", "explain"):
        done = run(command)
        assert done.returncode == 2 and "pip install" in done.stderr, done
