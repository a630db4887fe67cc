"""Whether a new version has fixed a finding that others were merged into."""

import pytest

from repro.core.options import Options
from repro.hunt import duplicates
from repro.hunt.recheck import Recheck, Rechecker
from tests.unit.hunt.findings import finding, journal_with


@pytest.mark.parametrize(
    ("own", "of_duplicate", "state"),
    [
        ("fixed", "fixed", "fixed"),
        ("fixed", "still there", "still there"),
        ("fixed", "unknown", "unknown"),
        ("still there", "fixed", "still there"),
    ],
)
def test_a_finding_is_only_fixed_if_its_duplicates_are(tmp_path, own, of_duplicate, state):
    first, second = finding("divergence:cache"), finding("wrong_answer:code word")
    duplicates.merge(second, first)

    class Scripted(Rechecker):
        def _alone(self, each):
            return Recheck(each.name, "", own if each is first else of_duplicate, "")

    rechecker = Scripted(tmp_path, journal_with(first, second), Options(), (), None, print)
    assert rechecker.with_duplicates(first).state == state
