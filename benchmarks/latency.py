"""A soak's latency figures beside aiperf's, for the same trace and server.

Usage: python -m benchmarks.latency
The server is `fast_server`, whose pace does not depend on how much CPU its client leaves it.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from random import Random

from benchmarks import peers
from benchmarks.fast_server import running
from benchmarks.targets import Targets
from repro import api

REQUESTS, STREAMS, GAP_MS = 120, 4, 40
THEIR_NAMES = {
    "ttft": "time_to_first_token",
    "tpot": "inter_token_latency",
    "e2e": "request_latency",
}
SHARE, MILLISECONDS = 0.05, 5  # Two figures agree if they differ by less than either of these.


def by_aiperf(url: str, trace: Path) -> dict[str, dict[str, float]]:
    flags = (
        f"profile --model mock --url {url} --endpoint-type chat --streaming "
        f"--concurrency {STREAMS} --request-count {REQUESTS} --use-server-token-count "
        "--custom-dataset-type mooncake_trace "
        "--ui none --no-gpu-telemetry --no-server-metrics --artifact-dir aiperf"
    ).split()
    paths = ["--input-file", str(trace), "--tokenizer", str(peers.tokenizer())]
    command = [*peers.program("aiperf"), *flags, *paths]
    subprocess.run(command, cwd=trace.parent, stdout=subprocess.DEVNULL, check=True)
    return dict(json.loads((trace.parent / "aiperf/profile_export_aiperf.json").read_text()))


def main() -> int:
    targets, rng = Targets(), Random(0)
    with tempfile.TemporaryDirectory() as folder, running(GAP_MS) as url:
        lengths = [(rng.randrange(64, 512), rng.randrange(8, 40)) for _ in range(REQUESTS)]
        lines = (json.dumps({"input_length": a, "output_length": b}) for a, b in lengths)
        (trace := Path(folder, "trace.jsonl")).write_text("\n".join(lines))
        out = Path(folder, "soak")
        run = api.soak(url=url, trace=trace, concurrency=STREAMS, out=out, quiet=True)
        (ours,) = (g for g in run.summary["latency"]["by_workload"] if g["name"] == "trace")
        theirs = by_aiperf(url, trace)
    for name, their_name in THEIR_NAMES.items():
        for percentile, value in ours[name].items():
            other = theirs[their_name][percentile]
            agrees = abs(value - other) < max(SHARE * other, MILLISECONDS)
            targets.require(f"{name} {percentile}: {value:.1f} ms, aiperf {other:.1f}", agrees)
    value, other = ours["throughput"], theirs["output_token_throughput"]["avg"]
    agrees = abs(value - other) < SHARE * other
    targets.require(f"throughput: {value:.1f} tokens/s, aiperf {other:.1f}", agrees)
    return targets.status


if __name__ == "__main__":
    sys.exit(main())
