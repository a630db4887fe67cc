"""Work on a second core gives what it would have given here."""

import os
import signal
import time

import psutil
import pytest

from analysis import reading
from analysis.meanwhile import meanwhile
from analysis.record import Record
from analysis.summary import summarise
from tests.harness.silent_faults import recorded_run


def test_the_work_is_done_by_another_process():
    with meanwhile(os.getpid) as result:
        assert result() != os.getpid()


def test_it_is_done_here_if_that_process_dies():
    here = os.getpid()
    with meanwhile(lambda: os.getpid() == here or os.kill(os.getpid(), signal.SIGKILL)) as result:
        assert result() is True


def test_its_error_is_raised_here_and_only_here(capfd):
    with meanwhile(lambda: 1 / 0) as result, pytest.raises(ZeroDivisionError):
        result()
    assert capfd.readouterr().err == ""


def test_work_that_nobody_waits_for_is_ended():
    before = set(psutil.Process().children())
    with meanwhile(lambda: time.sleep(60)):
        (worker,) = set(psutil.Process().children()) - before
    assert not worker.is_running()


def test_a_long_record_has_the_same_summary_on_two_cores(tmp_path, monkeypatch):
    recorded_run(tmp_path, "hit on a reply")
    on_one, forks = summarise(Record(tmp_path)), []
    monkeypatch.setattr(reading, "LONG", 1)
    monkeypatch.setattr(reading, "has_spare_core", lambda: forks.append(1) or True)
    assert summarise(Record(tmp_path)) == on_one and forks
    assert on_one.faults and on_one.figures
