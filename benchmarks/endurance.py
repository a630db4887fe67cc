"""The harness at scale: many streams, a million requests, and a log of a gigabyte.

`python -m benchmarks.endurance [streams] [million] [scan]`; about an hour on two cores, with
5 GB in the temporary folder.
"""

import contextlib
import json
import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from random import Random

import psutil

from benchmarks.fast_server import running, served
from benchmarks.targets import Targets
from repro.core import record

REPRO = [sys.executable, "-m", "repro"]
STREAMS, REQUESTS, LOG_BYTES = 1000, 1_000_000, 10**9
CORE = "\x1b[0;36m(EngineCore pid=77)\x1b[0;0m"
HEALTHY = (
    '(APIServer pid=41) INFO:     10.0.0.{n}:5{n} - "POST /v1/chat/completions HTTP/1.1" 200 OK',
    f"{CORE} INFO 03-02 10:00:00 [loggers.py:259] Avg prompt throughput: {{n}}.5 tokens/s, Avg "
    "generation throughput: 80.1 tokens/s, Running: 3 reqs, GPU KV cache usage: 4.1%",
    "[2026-03-02 10:00:00 TP0] Prefill batch, #new-seq: 1, #new-token: {n}, #cached-token: 0",
    "slot update_slots: id  2 | task {n} | memory_seq_rm [{n}, end)",
    "WARNING 03-02 10:00:00 [serving.py:88] Request {n} failed validation; using the default",
    "Mar  2 10:00:00 node kernel: [{n}.000001] veth{n}: entered promiscuous mode",
)
FAULTS = (
    "[9.5] NVRM: Xid (PCI:0000:3b:00): 31, pid=77, name=python3, Ch 00000008\n"
    f"{CORE} RuntimeError: CUDA error: an illegal memory access was encountered\n"
)


@dataclass(frozen=True)
class Spent:
    status: int
    seconds: float
    peak_mb: float


def spend(*arguments: object, output: Path, look: Callable[[int], None] = lambda _: None) -> Spent:
    """Runs a command of `repro`, and meanwhile calls `look` with its pid."""
    began, peak, command = time.monotonic(), 0.0, [*REPRO, *map(str, arguments)]
    with output.open("wb") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            while process.poll() is None:
                peak = max(peak, _memory_mb(process.pid, "VmHWM"), _shared_mb(process.pid))
                look(process.pid)
                time.sleep(0.1)
        finally:
            process.terminate()
    return Spent(process.returncode, time.monotonic() - began, peak)


def _memory_mb(pid: int, field: str) -> float:
    match = re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(match[1]) * 1024 / 1e6 if match else 0


def _shared_mb(pid: int) -> float:
    """Returns the memory of a process and its children. A page that they share counts once."""
    with contextlib.suppress(psutil.Error):
        if children := (parent := psutil.Process(pid)).children():
            return sum(each.memory_full_info().pss for each in (parent, *children)) / 1e6
    return 0


def streams(folder: Path, targets: Targets) -> None:
    trace, out = folder / "trace.jsonl", folder / "run"
    trace.write_text('{"input_length": 128, "output_length": 256}\n' * 3 * STREAMS)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with running(gap_ms=50) as url:
        # The harness must raise this limit itself.
        resource.setrlimit(resource.RLIMIT_NOFILE, (512, limits[1]))
        traffic = ("--url", url, "--stress", "--trace", trace, "--concurrency", STREAMS)
        spent = spend("soak", *traffic, "--out", out, output=folder / "output")
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    exposure = json.loads((out / record.SUMMARY).read_text())["exposure"]
    print(f"{exposure['outcomes']} in {spent.seconds:.0f} s and {spent.peak_mb:.0f} MB")
    peak = exposure["peak_concurrency"]
    targets.require(f"{peak:,} streams at once, and clean", peak >= STREAMS and not spent.status)


def million(folder: Path, targets: Targets) -> None:
    """Sends a million requests of the default mix, which take some 3 kB each on disk."""
    out, output, memory = folder / "run", folder / "output", list[float]()
    count = 0
    with running(gap_ms=0) as url:

        def until_served(pid: int) -> None:
            nonlocal count
            if count < REQUESTS and (count := served(url)["requests"]) >= REQUESTS / 10:
                memory.append(_memory_mb(pid, "VmRSS"))
                if count >= REQUESTS:
                    os.kill(pid, signal.SIGINT)

        traffic = ["--url", url, "--stress", "--seed", "0", "--duration", "3h"]
        traffic += ["--ignore", "conformance"]  # The mock really does ignore most features.
        soak = spend("soak", *traffic, "--out", out, output=output, look=until_served)
    if count < REQUESTS:
        sys.exit(f"The soak ended early:\n{output.read_text()[-2000:]}")
    summary = json.loads((out / record.SUMMARY).read_text())
    requests = summary["requests"]
    size = (out / record.REQUESTS).stat().st_size / 1e9
    print(f"{requests:,} requests in {soak.seconds:,.0f} s; {size:.1f} GB on disk")
    first, last = memory[0], memory[-1]
    # The soak was stopped before its duration, so it is inconclusive at best.
    faults = ", ".join(fault["signature"] for fault in summary["faults"])
    targets.require(f"faults: {faults or 'none'}", not faults)
    targets.require(f"{soak.peak_mb:.0f} MB at most, its report included", soak.peak_mb < 300)
    targets.require(f"{first:.0f} MB after a tenth, {last:.0f} at the end", last <= 1.1 * first)
    tenth = spend("report", _first_part(out, requests // 10), output=output)
    whole = spend("report", out, output=output)
    in_time = whole.seconds < 120 and whole.status == soak.status
    targets.require(f"report in {whole.seconds:.1f} s", in_time)
    targets.require(f"report in {whole.peak_mb:.0f} MB", whole.peak_mb < 2000)
    times = whole.seconds / tenth.seconds
    targets.require(f"{times:.1f} times the {tenth.seconds:.1f} s of its first tenth", times < 11)


def _first_part(run: Path, requests: int) -> Path:
    part, starts = run.with_name("part"), record.Record(run).requests()
    end = next(item.t for item in starts if item.id >= requests)
    part.mkdir()
    (part / record.RUN).write_bytes((run / record.RUN).read_bytes())
    for name in (record.REQUESTS, record.EVENTS, record.SAMPLES):
        with (run / name).open("rb") as lines, (part / name).open("wb") as file:
            for line in takewhile(lambda line: json.loads(line)["t"] < end, lines):
                file.write(line)
    return part


def scan(folder: Path, targets: Targets) -> None:
    rng, log, output = Random(0), folder / "log", folder / "output"
    lines = (rng.choice(HEALTHY).format(n=rng.randrange(256)) for _ in range(90_000))
    block, spent, planted = "".join([*(f"{line}\n" for line in lines), FAULTS]).encode(), [], 0
    for size in (LOG_BYTES // 10, LOG_BYTES):
        with log.open("ab") as file:
            while file.tell() < size:
                planted += 2 * bool(file.write(block))
        spent.append(spend("scan", "--json", log, output=output))
    found, speed = len(output.read_text().splitlines()), log.stat().st_size / 1e6 / spent[1].seconds
    small, large = (each.peak_mb for each in spent)
    targets.require(f"scan finds {found} of {planted} faults", found == planted)
    targets.require(f"scan at {speed:.0f} MB/s", speed >= 50)
    targets.require(f"{small:.0f} MB for a tenth, {large:.0f} for all", large <= 1.1 * small)


PARTS = {"streams": streams, "million": million, "scan": scan}


def main(names: list[str]) -> int:
    targets = Targets()
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            PARTS[name](Path(folder), targets)
    return targets.status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(PARTS)))
