"""What a summary says of the factors that a fault depends on."""

from msgspec import Struct


class Factor(Struct, kw_only=True):
    name: str
    condition: str  # In words: the one under which the faults fell most unevenly.
    value: float | str | None = None  # Its threshold, residue, workload or setting.
    faults: int  # That fell under the condition,
    of: int  # out of those for which the factor is known.
    exposure: float  # The condition's share: the largest of that in tokens, requests and time.
    rate_ratio: float  # Under the condition against outside it.
    p_value: float  # Corrected for the factors and thresholds that were tried.
    named: bool = False
    confounded_with: list[str] = []


class Correlation(Struct, kw_only=True):
    fault: str
    faults: int  # That are independent of each other.
    sentence: str
    named: list[str] = []  # Empty where the data cannot tell.
    next_run: str | None = None  # What would tell, or part the factors that moved together.
    positions: tuple[int, int] | None = None  # The lowest and the highest of the faults.
    factors: list[Factor] = []  # All that varied.
