"""Finds fatal errors in the logs of vLLM, SGLang, llama.cpp, Ollama and their kin.

A crash prints many alarming lines: a cause, announcements, tracebacks, consequences in each rank.
They are gathered into one finding, named by the most telling cause among them. A traceback alone
is not fatal, since healthy servers log those too.
"""

import re
from dataclasses import dataclass

from monitors.lines import unwrap

CUDA_CAUSES = ("illegal_memory", "device_assert", "cuda_error")
QUIET_LINES = 40  # Ordinary lines after which a new fatal line is a new incident.
# A higher rank explains a lower one. An exception with no type seen yet ranks 0.
RANKS = {"signal": 1, "exception": 2, "watchdog": 2, "nccl": 2, "cuda_error": 3, "assertion": 3}
ROOT = 4


@dataclass(frozen=True)
class Rule:
    cause: str
    pattern: re.Pattern[str]
    deadly: bool  # The line says, or implies, that a process ends.


def _rule(cause: str, *patterns: str, deadly: bool = True) -> Rule:
    return Rule(cause, re.compile("|".join(patterns)), deadly)


_GPU_ERROR = (
    r"(?:CUDA|HIP|ROCm|MUSA|Cuda|cuda)(?: runtime| driver)? (?:[Ee]rror|failure)|Error \[CUDA\]"
)
# The first match wins, so the specific comes first.
RULES = (
    _rule(
        "illegal_memory",
        r"illegal memory access",
        r"(?:cuda|hip)ErrorIllegalAddress|CUDA_ERROR_ILLEGAL_ADDRESS",
        r"Memory access fault by GPU",
        deadly=False,
    ),
    _rule(
        "device_assert",
        r"device-side assert triggered",
        r"block: \[[\d,]+\], thread: \[[\d,]+\] Assertion",
        deadly=False,
    ),
    _rule(
        "out_of_memory",
        r"OutOfMemoryError\b|(?:CUDA|HIP|XPU) out of memory|ErrorOutOfDeviceMemory|std::bad_alloc",
        rf"(?:{_GPU_ERROR}|cudaMalloc failed).{{0,60}}out of memory",
        r"CUBLAS_STATUS_ALLOC_FAILED|CUDA_ERROR_OUT_OF_MEMORY|^MemoryError\b",
        r"No available memory for the cache blocks",
        deadly=False,
    ),
    _rule(
        "cuda_error",
        rf"(?:{_GPU_ERROR})(?::|\"|$| in | \d| ')",
        r"CU(?:BLAS|DNN)_STATUS_(?:EXECUTION_FAILED|INTERNAL_ERROR)|ErrorDeviceLost",
        deadly=False,
    ),
    _rule(
        "nccl",
        r"Watchdog caught collective operation timeout",
        r"NCCL [Ee]rror(?::| in)|DistBackendError: |NCCL communicator was aborted",
        r"ProcessGroupNCCL's watchdog got stuck",
    ),
    _rule(
        "watchdog",
        r"[Ww]atchdog timeout \((?!.*soft=True)",
        r"RPC call to \S+ timed out",
        r"Engine iteration timed out",
    ),
    _rule(
        "assertion",
        r"GGML_ASSERT(?:\(.*\) failed|: )",
        r"\.(?:c|cc|cpp|cu|cuh|h|hpp|m):\d+: fatal error",
        r"^\S*/(?:ggml|llama|server|common)[\w-]*\.(?:c|cpp|cu):\d+: (?!.*(?i:warn|note))\S",
        r"Assertion [`'].*' failed|\[ERROR\].*Assertion failed",
    ),
    _rule(
        "signal",
        r"(?:died|crashed|exited|terminated|failed)\b.{0,60}exit ?code:? ?\(?-(?!15\b|2\b)\d+",
        r"exited with code 13[4-79]\b|code=(?:dumped|killed), status=(?!15/|2/)\d+/",
        r"(?:terminated|stopped|exited)\b.{0,40}signal: (?!terminated|interrupt)",
        r"^SIG(?:SEGV|ABRT|BUS|ILL|FPE): |Fatal Python error: (?:Seg|Abort|Bus|Illegal|Floating)",
        r"(?:^|\d )(?:Segmentation fault|Bus error|Illegal instruction|Aborted)"
        r"\b(?:$|\s+\(core|\s\s)",
        r"^Killed$|: line \d+: +\d+ Killed|Caught signal \d+ \(",
        r"\*\*\* SIG(?:SEGV|ABRT|BUS) received|!!!!!!! Segfault encountered",
    ),
    _rule(
        "exception",
        r"EngineCore(?:_\w+)? (?:encountered a fatal error|failed to start|hit an exception)",
        r"(?:WorkerProc|Scheduler|TpModelWorkerClient|\w+Manager|\w+Controller) hit an exception",
        r"WorkerProc (?:failed to start|initialization failed)|Engine core initialization failed",
        r"died unexpectedly|[Ee]ngine core exited unexpectedly|crashed with exit code (?!-15\b|0)",
        r"(?:Async|MQ)?EngineDeadError\b|Engine (?:background task failed|process failed to start)",
        r"^Process [\w:-]+:$|Received sigquit|SIGQUIT received",
        r"terminate called (?:after|without)|^panic: |^fatal error: |Fatal Python error",
        r"llama[- ](?:server|runner) terminated|process has terminated",
        r"model runner has unexpectedly stopped|exiting due to model loading error",
    ),
)
_ANY_RULE = re.compile(
    r"rror|ERROR|ail|ssert|ASSERT|emory|alloc|ALLOC|imed? ?out|died|exit|atal|xception|ermina"
    r"|SIG|sig|ault|Killed|Abort|abort|Illegal|stuck|stopped|panic|Process "
    r"|code=|what\(|_STATUS_|\.c\w*:\d"
)
_RAISED = re.compile(r"(?:\w+\.)*(\w*(?:Error|Exception|Interrupt|Exit|Empty|Timeout))(?::|$)")
_FRAME = re.compile(r'\s+File "(?:.*[/\\])?([^"]+)", line \d+, in (\S+)')
_CONSEQUENCE = re.compile(
    r"EngineDeadError|EngineGenerateError|CancelledError|SystemExit|root cause"
)
_STARTING = re.compile(
    r"Initializing .{0,20}engine \(|non-default args|server_args=|msg=\"(?:server config|starting)"
    r"|^build(?:_info)?: |llama_model_loader: loaded meta"
)
_SERVING = re.compile(
    r"startup complete|is listening on|runner started in|retrying without|fired up"
)
# Lines that quote a request hold whatever its author wrote, and hints name errors that never were.
_QUOTING = re.compile(
    r"Received request|Receive: obj=|Finish: obj=|\brequest: |\"prompt\":"
    r"|Search for `|Ignore import error"
)


@dataclass
class Fatal:
    line: int
    cause: str
    text: str
    deadly: bool
    rank: int
    frame: str = ""  # `file:function` where a Python exception was raised.


class FatalReader:
    """Fed plain lines. `current` is the incident so far; it is returned once it is over."""

    def __init__(self) -> None:
        self.current: Fatal | None = None
        self._quiet = 0
        self._frame = ""
        self._traceback = False  # The last line opened one.
        self._uncaught = False  # The open traceback began at the top of the main thread.

    def feed(self, number: int, line: str) -> list[Fatal]:
        level, message = unwrap(line)
        if self._follow_traceback(level, message):
            return []
        if self.current and (_STARTING.search(message) or _SERVING.search(message)):
            # Servers retry a failed allocation with less. If one then serves, that was no fault.
            return (
                self.flush()
                if self.current.deadly or _STARTING.search(message)
                else self._survive()
            )
        found = None if level in ("D", "I", "W") else self._classify(number, message)
        if found is not None:
            return self._merge(found)
        self._quiet += level != "E" and bool(message)
        return self.flush() if self._quiet > QUIET_LINES else []

    def flush(self) -> list[Fatal]:
        over, self.current = self.current, None
        return [over] if over else []

    def _survive(self) -> list[Fatal]:
        return [fatal for fatal in self.flush() if fatal.cause != "out_of_memory"]

    def _follow_traceback(self, level: str, message: str) -> bool:
        """True for a frame or a line of source, whose words are not the log's own."""
        opened, self._traceback = self._traceback, message.startswith("Traceback (most recent")
        if frame := _FRAME.match(message):
            self._frame = f"{frame[1]}:{frame[2]}"
            if opened:
                self._uncaught = not level and frame[2] in ("<module>", "_run_module_as_main")
            return True
        return bool(self._frame) and message.startswith("    ")

    def _classify(self, number: int, message: str) -> Fatal | None:
        frame, self._frame = self._frame, ""
        uncaught, self._uncaught = self._uncaught, False
        raised = _RAISED.match(message)
        if not (raised or _ANY_RULE.search(message)) or _QUOTING.search(message):
            return None
        if raised and raised[1] in ("KeyboardInterrupt", "SystemExit"):
            if self.current and not self.current.rank and self.current.text.startswith("Process "):
                self.current = None  # That process was asked to stop.
            return None
        text = message.strip()[:500]
        if rule := next((rule for rule in RULES if rule.pattern.search(message)), None):
            rank = 0 if rule.cause == "exception" else RANKS.get(rule.cause, ROOT)
            deadly = rule.deadly or uncaught or bool(RULES[-1].pattern.search(message))
            return Fatal(number, rule.cause, text, deadly, rank)
        if self.current is None and not (raised and uncaught):
            return None
        if message.lstrip().startswith("what():"):
            return Fatal(number, "exception", text, True, RANKS["exception"])
        if raised and not _CONSEQUENCE.search(message):
            cause = "assertion" if raised[1] == "AssertionError" else "exception"
            return Fatal(number, cause, text, uncaught, RANKS["exception"], frame)
        return None

    def _merge(self, found: Fatal) -> list[Fatal]:
        self._quiet, current = 0, self.current
        if current is None or (current.rank == found.rank == ROOT and current.cause != found.cause):
            self.current = found
            return [current] if current else []
        # A signal that a process was seen to die of explains the exceptions that come after it.
        if found.rank > current.rank and not (
            current.cause == "signal" and found.cause == "exception"
        ):
            self.current = found
        assert self.current
        self.current.deadly = current.deadly or found.deadly
        return []
