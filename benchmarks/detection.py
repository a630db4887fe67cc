"""How soon agent traffic finds the planted race, and that it needs each of its three features.

`python -m benchmarks.detection [race] [controls]`; about 30 minutes for all on two cores.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from repro.engine.config import INJECTION_POINTS

RACE = ["--defect", "late-accept-wait"]
SEEDS, RACE_SECONDS, CORES_A_SOAK = range(10), 15, 3
HARMLESS = [
    "--numeric-noise", "--cache-drift", "--prefill-chunk=2048", "--replay-window=16",
    *(f"--inject={point}:0.01" for point in INJECTION_POINTS),
]  # fmt: skip
CONTROLS = {
    "healthy engine": [],
    "race, async off": [*RACE, "--", "--no-async-scheduling"],
    "race, drafts off": [*RACE, "--", "--speculative-tokens", "0"],
    "race, prefix cache off": [*RACE, "--", "--no-enable-prefix-caching"],
    "healthy engine, the race's stall": ["--", "--stall-ms", "40"],
    "healthy engine, every harmless control": ["--", *HARMLESS],
}


def soak(label: str, *arguments: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        started = time.monotonic()
        given = ["--workload", "agent", "--out", folder, *arguments]
        command = [sys.executable, "-m", "repro", "soak", *given]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=False)
        summary: dict[str, Any] = json.loads((Path(folder) / "summary.json").read_text())
    exposure = summary["exposure"]
    print(
        f"{label}: {summary['verdict']} in {time.monotonic() - started:.0f} s of wall time, "
        f"{exposure['seconds']} s after readiness, "
        f"{exposure['requests']} requests, acceptance {exposure['draft_acceptance']}. "
        f"{summary['sentence']}",
        flush=True,
    )
    return summary


def race() -> bool:
    def one(seed: int) -> dict[str, Any]:
        return soak(f"seed {seed}", "--seed", str(seed), "--duration", "50s", *RACE)

    with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // CORES_A_SOAK)) as pool:
        runs = list(pool.map(one, SEEDS))
    faults = [fault for run in runs for fault in run["faults"] if fault["kind"] == "crash"]
    tokens = sorted(fault["placement"]["generated_tokens"] for fault in faults)
    print(f"found on {len(tokens)} of {len(runs)} seeds; tokens {tokens}")
    print(f"median {statistics.median(tokens or [0]):,.0f}")
    slowest = max(run["exposure"]["seconds"] for run in runs)
    print(f"at most {slowest} s of traffic, target {RACE_SECONDS} s")
    return len(tokens) == len(runs) and slowest <= RACE_SECONDS


def controls() -> bool:
    runs = [soak(name, "--seed", "0", "--tokens", "30k", *rest) for name, rest in CONTROLS.items()]
    return all(run["verdict"] == "clean" for run in runs)


if __name__ == "__main__":
    parts = {"race": race, "controls": controls}
    passed = [parts[name]() for name in sys.argv[1:] or parts]
    sys.exit(0 if all(passed) else 1)
