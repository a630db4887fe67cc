"""`state-not-cleared`: a new request starts from whatever its slot last held."""

from repro.engine.executor import Executor
from repro.engine.step import Admission


class StateNotCleared(Executor):
    def clear(self, requests: list[Admission]) -> None:
        """Right only as long as no slot has been used before."""


OVERRIDES = {"executor": StateNotCleared}
