"""The optional features of the API. Each module here with `FEATURES` is found by itself."""

import pkgutil
from functools import cache
from importlib import import_module

from repro.core.request import VARIED, Request
from repro.workloads.features.feature import Feature


@cache
def by_name() -> dict[str, Feature]:
    """They come in the table's order, in which a feature follows the one that it needs."""
    modules = (import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__))
    found: list[Feature] = [each for module in modules for each in getattr(module, "FEATURES", ())]
    needs = {feature.name: feature.needs for feature in found}

    def depth(name: str) -> int:
        return depth(needs[name]) + 1 if name else 0

    return {each.name: each for each in sorted(found, key=lambda f: (f.group, depth(f.name)))}


def used_in(request: Request) -> list[Feature]:
    """A later release may have recorded a feature that this one lacks."""
    return [by_name()[name] for name in request.features if name in by_name()]


def is_steered(request: Request) -> bool:
    return request.tag == VARIED or any(feature.steers for feature in used_in(request))
