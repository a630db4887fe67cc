"""Prints each measured figure beside its target, and remembers a miss for the exit status."""


class Targets:
    def __init__(self) -> None:
        self.status = 0

    def require(self, what: str, met: bool) -> None:
        print(f"    {what}: {'met' if met else 'MISSED'}", flush=True)
        self.status |= not met

    def ratio(self, what: str, measured: float, least: float) -> None:
        self.require(f"{what} {measured:.2f}x, target {least:g}x", measured >= least)
