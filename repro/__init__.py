"""Finds the faults of inference servers: Jepsen for vLLM, SGLang and llama.cpp."""

import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

__version__ = "0.1.0"


def _pin(name: str) -> None:
    """Binds the package that lies beside this one, as a user's `analysis.py` would come first."""
    spec = PathFinder.find_spec(name, [str(Path(__file__).parents[1])])
    if spec and spec.loader and name not in sys.modules:
        sys.modules[name] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    elif spec and not Path(sys.modules[name].__file__ or "/").samefile(spec.origin or ""):
        raise ImportError(
            f"repro has a package `{name}`, and another is imported. Rename that one."
        )


for _name in ("analysis", "monitors", "workloads"):
    _pin(_name)
