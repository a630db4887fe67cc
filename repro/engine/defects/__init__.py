"""The planted defects and the harmless controls. Each is a module whose `OVERRIDES` maps a part of
the engine to a subclass that changes one seam of it."""

from collections.abc import Iterable
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from repro.engine.core import Parts


def plant(names: Iterable[str]) -> "Parts":
    """The sound parts under each named module's overrides. Several may share a part."""
    from repro.engine.core import Parts  # Late: naming the defects must not cost a torch import.

    parts = Parts()
    for name in dict.fromkeys(names):
        module = import_module(f"{__name__}.{name.replace('-', '_')}")
        for part, override in module.OVERRIDES.items():
            current = getattr(parts, part)
            merged = type(override.__name__, (override, current), {})
            parts = replace(parts, **{part: merged})
    return parts
