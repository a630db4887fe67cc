"""Each check's detector, on the real executor in virtual time and as a script's source."""

import ast
import inspect
import sys
from functools import partial

import pytest

from repro.analysis.checks.reproduction import UncheckableError
from repro.analysis.oracles import comparison
from repro.analysis.summary import summarise
from repro.core.options import Options
from repro.core.record import Record
from repro.shrink import history, script
from repro.shrink.candidates import InitialCandidates
from repro.shrink.shrinker import goal_for
from tests.support.goals import DETECTORS, example
from tests.support.silent_faults import FAULTS, HABITS, recorded_run, server
from tests.support.simulation import FakeTransport
from tests.support.virtual_soak import detected

UNCHECKABLE = {
    "GPU memory": "cannot read a server.s GPU memory",
    "scripts": "this kind of garbage",
}
# One fault for each detector and each way of using it.
CHECKED = [
    "hit on the prompt", "hit, with no way past the cache", "batch", "decode", "seed",
    "empty in a burst", "NaN after a hit", "loops in a batch", "forgets after a hit", "leak",
    "collapse", "cache dies", "slows", "slows under load", "slow at three", "blocks", "stream",
    "stop", "creeps",
]  # fmt: skip


def goal_of(folder, name):
    record = Record(recorded_run(folder, name))
    fault = summarise(record).faults[0]
    past = history.before(record, fault)
    goal = goal_for(record, fault, past, Options())
    return goal, InitialCandidates(past, fault, goal, {})


def detect(goal, candidate, overrides):
    return detected(partial(FakeTransport, server(**overrides)), goal, candidate)


@pytest.mark.long
@pytest.mark.parametrize("name", CHECKED)
def test_a_detector_finds_its_fault_and_passes_a_healthy_server_that_rounds(tmp_path, name):
    goal, initial = goal_of(tmp_path, name)
    candidates = (each for each in initial.candidates(False) if goal.fits(each.trace))
    found = next(each for each in candidates if detect(goal, each, FAULTS[name][1]))
    assert detect(goal, found, HABITS["one path in 16 bits"] if name != "seed" else {}) is None


@pytest.mark.long
@pytest.mark.parametrize("name", UNCHECKABLE)
def test_a_fault_that_no_script_can_see_says_why(tmp_path, name):
    with pytest.raises(UncheckableError, match=UNCHECKABLE[name]):
        goal_of(tmp_path, name)


@pytest.mark.parametrize("name", DETECTORS)
def test_a_script_is_python_3_8_with_the_traffic_first_and_the_detectors_own_source(name):
    trace, goal = example(name)
    source, detector = script.render(trace, goal, 1), goal.reproduction.detector.func
    assert source.index("TRAFFIC = ") < source.index(inspect.getsource(detector).rstrip())
    for node in ast.walk(ast.parse(source, feature_version=(3, 8))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules = (
                [node.module] if isinstance(node, ast.ImportFrom) else [a.name for a in node.names]
            )
            assert {module.partition(".")[0] for module in modules} <= sys.stdlib_module_names


def test_a_script_measures_a_shift_with_the_functions_of_the_check_itself():
    source = script.render(*example("shift"), 1)
    for function in (comparison.aligned, comparison.paired, comparison.shift_of):
        assert inspect.getsource(function).rstrip() in source
