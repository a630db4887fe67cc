"""The project as users install it, run from a directory that is not the checkout.

Each test makes a new environment, in which pip picks the newest dependencies that are allowed.
"""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.release.manual import ROOT
from tests.support.shrinking import launch

pytestmark = pytest.mark.install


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
        shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    commit = "git init -q; git add -A; git -c user.name=test -c user.email= commit -qm Source"
    subprocess.run(commit, shell=True, cwd=folder, check=True)
    return folder


@pytest.fixture
def run(tmp_path):
    """Runs a program of a new, empty environment, from a folder with namesakes of our packages."""
    environment, elsewhere = tmp_path / "env", tmp_path / "elsewhere"
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    elsewhere.mkdir()
    for name in ("analysis", "monitors", "workloads"):
        (elsewhere / f"{name}.py").write_text("raise SystemExit('a stranger was imported')")

    def run(*words, program="repro"):
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        command = [environment / "bin" / program, *map(str, words)]
        return subprocess.run(command, cwd=elsewhere, env=variables, capture_output=True, text=True)

    yield run
    shutil.rmtree(environment)  # With torch it takes gigabytes, and pytest keeps its folders.


def pip(run, *words):
    done = run(*words, program="pip")
    assert done.returncode == 0, done.stderr


def install(run, *what):
    pip(run, "install", "--no-compile", "--constraint", ROOT / "constraints.txt", *what)


def soaked(run, out, *options):
    """The exit status and the kinds of fault."""
    done = run("soak", "--seed", 0, "--out", out, *options)
    assert (out / "report.html").exists(), done
    faults = json.loads((out / "summary.json").read_text())["faults"]
    return done.returncode, [fault["kind"] for fault in faults]


def explains(run, out):
    done = run("explain", *launch("repeat", "--enable-reuse"), "--seed", 0, "--out", out)
    assert done.returncode == 1 and "does not occur without `--enable-reuse`" in done.stdout, done
    return {"report.html", "reproducer.py", "issue.md"} <= {path.name for path in out.iterdir()}


@pytest.mark.parametrize("way", ["wheel", pytest.param("git", marks=pytest.mark.nightly)])
def test_an_install_soaks_its_own_engine_and_explains(source, run, tmp_path, way):
    what = f"git+file://{source}"
    if way == "wheel":
        pip(run, "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
        (what,) = tmp_path.glob("*.whl")
    install(run, what)
    code = "from repro.engine.kernels import cpu; print(cpu)"
    assert str(tmp_path) in run("-c", code, program="python").stdout
    assert soaked(run, tmp_path / "faulty", "--defect", "unbounded-state-copy") == (1, ["crash"])
    assert soaked(run, tmp_path / "healthy", "--workload", "revisit") == (0, [])
    assert explains(run, tmp_path / "explained")


def test_the_harness_alone_does_all_but_start_the_engine(source, run, tmp_path, monkeypatch):
    install(run, "--requirement", source / "requirements/harness.txt")
    monkeypatch.setenv("CC", "false")  # Nor does it need a C compiler.
    install(run, "--no-deps", source)
    out = tmp_path / "explained"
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
