"""The catalogue of planted defects. Each is a module whose classes override one seam."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from repro.engine.core import Parts


@dataclass(frozen=True)
class Defect:
    mechanism: str
    stall_ms: float = 0  # The delay that widens its race, unless `--stall-ms` gives another.


DEFECTS = {
    "late-accept-wait": Defect(
        "Input preparation rewrites a buffer before waiting for the step whose state copy "
        "still reads it.",
        stall_ms=40,
    ),
    "unbounded-accept-index": Defect(
        "The state slot is looked up at accepted - 1 with no bound, so a count of 0 reads "
        "before the row."
    ),
}


def plant(names: Iterable[str]) -> "Parts":
    """The sound parts under each named defect's overrides. Several may share a part."""
    from repro.engine.core import Parts  # Late: naming the defects must not cost a torch import.

    parts = Parts()
    for name in dict.fromkeys(names):
        module = import_module(f"{__name__}.{name.replace('-', '_')}")
        for part, override in module.OVERRIDES.items():
            current = getattr(parts, part)
            merged = type(override.__name__, (override, current), {})
            parts = replace(parts, **{part: merged})
    return parts
