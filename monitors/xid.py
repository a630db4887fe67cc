"""Xid codes in words. Meanings follow NVIDIA's Xid catalogue; the causes are our judgement."""

from dataclasses import dataclass

SOFTWARE, EITHER, DRIVER, HARDWARE = (
    "the application",
    "the application or the driver",
    "the driver or the firmware",
    "the hardware",
)
FOLLOW_UP = "an earlier error"


@dataclass(frozen=True)
class Xid:
    meaning: str
    cause: str
    advice: str

    @property
    def follows_another(self) -> bool:
        return self.cause == FOLLOW_UP

    @property
    def side(self) -> str | None:
        """Software or hardware, where the code tells."""
        sides = dict.fromkeys((SOFTWARE, EITHER, DRIVER), "software") | {HARDWARE: "hardware"}
        return sides.get(self.cause)

    @property
    def hits_whole_gpu(self) -> bool:
        """Then the pid in the line is whoever called the driver next, often a monitor."""
        return self.cause in (DRIVER, HARDWARE)


_RESET, _RESTART = "Reset the GPU.", "Restart the server."
_DEBUG = "Look for a bad index or a race; test the card only if it recurs on this one alone."
_EARLIER = "See the Xid before it, or the server's log."
_NVLINK = Xid("an NVLink reported an error", HARDWARE, "Check the links.")
CATALOGUE = {
    8: Xid("the GPU stopped processing, as when a launch times out", EITHER, _RESTART),
    13: Xid("a kernel raised an engine exception", SOFTWARE, _DEBUG),
    31: Xid("a kernel touched memory that is not mapped for it", SOFTWARE, _DEBUG),
    32: Xid("the command stream was corrupt", "the driver or the PCIe link", _RESTART),
    38: Xid("the firmware failed", DRIVER, "Report it to the vendor."),
    43: Xid("the process's channel was stopped", FOLLOW_UP, _EARLIER),
    45: Xid("the driver cleaned up after an error or a killed process", FOLLOW_UP, _EARLIER),
    48: Xid("memory had a double-bit ECC error", HARDWARE, _RESET),
    62: Xid("an internal micro-controller halted", DRIVER, _RESET),
    63: Xid("a failing memory row was marked for remapping", HARDWARE, "A reset applies it."),
    64: Xid("a failing memory row could not be remapped", HARDWARE, "Reset; tell the vendor."),
    69: Xid("the graphics engine refused a command", EITHER, _RESTART),
    74: _NVLINK,
    79: Xid("the GPU fell off the bus", HARDWARE, "Reboot; check power, heat and the slot."),
    92: Xid("single-bit ECC errors are frequent", HARDWARE, "Watch the card."),
    94: Xid("a memory error was contained to one process", HARDWARE, _RESTART),
    95: Xid("a memory error could not be contained", HARDWARE, _RESET),
    109: Xid("a context switch timed out", EITHER, _RESET),
    119: Xid("the GPU's system processor did not answer", DRIVER, _RESET),
    120: Xid("the GPU's system processor failed", DRIVER, _RESET),
    140: Xid("an ECC error was not recovered", HARDWARE, _RESET),
    143: Xid("the GPU failed to initialise", HARDWARE, _RESET),
    **dict.fromkeys(range(144, 151), _NVLINK),
    154: Xid("the recovery action for the GPU changed", FOLLOW_UP, "Do what the line names."),
    171: Xid("DRAM had an uncorrectable error", HARDWARE, _RESET),
    172: Xid("SRAM had an uncorrectable error", HARDWARE, _RESET),
}
UNKNOWN = Xid("a code that is not in our table", "an unknown cause", "See NVIDIA's Xid catalogue.")


def look_up(code: int) -> Xid:
    return CATALOGUE.get(code, UNKNOWN)


def explain(code: int) -> str:
    xid = look_up(code)
    return f"Xid {code}: {xid.meaning}. It usually points to {xid.cause}. {xid.advice}"
