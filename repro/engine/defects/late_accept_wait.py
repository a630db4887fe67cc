"""`late-accept-wait`: the wait comes after the write that it should guard."""

from repro.engine.runner import HostBuffer, Runner
from repro.engine.step import Step


class LateAcceptWait(Runner):
    """If the host gets here first, the older step's state copy reads this step's targets.

    That is harmless until a row crosses a block boundary in the older step. Then it copies to a
    slot that the device has not been told is that row's.
    """

    def prepare_inputs(self, buffer: HostBuffer, step: Step) -> None:
        buffer.fill(step)
        buffer.wait_until_free()


OVERRIDES = {"runner": LateAcceptWait}
