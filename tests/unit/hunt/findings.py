"""Findings and journals for tests."""

from repro.analysis.faults.listing import Fault
from repro.analysis.faults.location import FaultLocation
from repro.analysis.oracles.follow_up import Impact
from repro.hunt.journal import Finding, Journal, name_for


def fault(signature):
    return Fault(
        kind=signature.partition(":")[0],
        signature=signature,
        summary=f"It showed {signature}.",
        seconds=1,
        found_seconds=1,
        impact=Impact(),
        location=FaultLocation(generated_tokens=0),
        evidence=[],
        excerpts={},
    )


def finding(signature, **more):
    usual = {"status": "confirmed", "flags_tried": True, "arms": [], "found_seconds": 1}
    return Finding(name=name_for(1, signature), fault=fault(signature), **usual | more)


def journal_with(*findings):
    return Journal(version="0", started_at="", seed=0, options={}, findings=list(findings))
