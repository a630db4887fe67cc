"""The harness's CPU for each streamed token, beside that of other load generators.

`python -m benchmarks.overhead [CLIENT ...]`; about 20 minutes on two cores.

Each client sends `fast_server` streamed chats of 512 tokens in and 256 out, 64 at once. Its cost is
the CPU that its process tree needs for a long run beyond a short one, reports included, over the
extra tokens that the server counted.
"""

import ctypes
import json
import os
import resource
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

from benchmarks import peers
from benchmarks.fast_server import running, served
from benchmarks.targets import Targets

ROUNDS, SHORT_RUN, LONG_RUN = 5, 64, 320  # The clients take turns, with runs of so many requests.
STREAMS, PROMPT, REPLY = 64, 512, 256
GAP_MS = 10  # Between the tokens of a stream.
# The harness must be this many times cheaper than these. The Rust clients record and check nothing,
# and are measured for scale.
CHEAPER, PYTHON_PEERS = 4, ("aiperf", "guidellm")
FIRST_REQUEST_SECONDS = 1.0


def command(client: str, url: str, requests: int, folder: Path) -> list[str]:
    if client == "repro":
        line = json.dumps({"input_length": PROMPT, "output_length": REPLY})
        (folder / "trace.jsonl").write_text(f"{line}\n" * requests)
        flags = f"soak --url {url} --stress --trace trace.jsonl --concurrency {STREAMS}"
        return [sys.executable, "-m", "repro", *flags.split()]
    words = shlex.quote(str(peers.tokenizer()))
    like_vllm = (
        f"--base-url {url} --model mock --tokenizer {words} --num-prompts {requests} "
        f"--max-concurrency {STREAMS} --random-input-len {PROMPT} --random-output-len {REPLY} "
        "--disable-tqdm"
    )
    flags = {
        "aiperf": f"profile --model mock --url {url} --endpoint-type chat --streaming "
        f"--tokenizer {words} --concurrency {STREAMS} --request-count {requests} --isl {PROMPT} "
        f"--osl {REPLY} --ui none --no-gpu-telemetry --no-server-metrics",
        "guidellm": f"run --backend kind=openai_http,target={url},model=mock "
        f"--profile kind=concurrent,streams={STREAMS} "
        f"--constraint kind=max_requests,count={requests} "
        f"--data kind=synthetic_text,prompt_tokens={PROMPT},output_tokens={REPLY} "
        f"--tokenizer kind=huggingface_auto,model={words} --disable-progress",
        "vllm-rs": f"--backend openai-chat --dataset-name random {like_vllm}",
        "sglang-bench": f"--backend vllm-chat --dataset-name random-ids {like_vllm} "
        "--random-range-ratio 1",
    }[client]
    return [*peers.program(client), *shlex.split(flags)]


def spend(client: str, url: str, requests: int) -> tuple[float, int]:
    """The CPU seconds of the client's tree, and the tokens that it was sent."""
    with tempfile.TemporaryDirectory() as folder:
        words = command(client, url, requests, Path(folder))
        offline = {"HF_HUB_OFFLINE": "1"} if client != "aiperf" else {}
        tokens, before = served(url)["tokens"], resource.getrusage(resource.RUSAGE_CHILDREN)
        done = subprocess.run(
            words, cwd=folder, env=os.environ | offline, capture_output=True, text=True
        )
        _reap()
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode:
        sys.exit(
            f"{client} exited with status {done.returncode}:\n{(done.stdout + done.stderr)[-4000:]}"
        )
    return sum(after[:2]) - sum(before[:2]), served(url)["tokens"] - tokens


def _adopt_orphans() -> None:
    """A worker that outlives its parent must still be counted as ours."""
    set_child_subreaper = 36
    ctypes.CDLL(None).prctl(set_child_subreaper, 1)


def _reap() -> None:
    orphans = [p for p in psutil.Process().children() if "benchmarks.fast_server" not in _words(p)]
    psutil.wait_procs(orphans, timeout=10)


def _words(process: psutil.Process) -> list[str]:
    with suppress(psutil.Error):
        return process.cmdline()
    return []


def cost(client: str, url: str) -> float:
    """Returns microseconds a token."""
    (short, few), (long, many) = (
        spend(client, url, requests) for requests in (SHORT_RUN, LONG_RUN)
    )
    return 1e6 * (long - short) / (many - few)


def first_request_seconds(url: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        began = time.monotonic()
        soak = [
            sys.executable,
            "-m",
            "repro",
            "soak",
            "--url",
            url,
            "--tokens",
            "1",
            "--out",
            folder,
        ]
        subprocess.run(soak, capture_output=True, check=False)
        first = (Path(folder) / "requests.jsonl").read_text().partition("\n")[0]
    return float(json.loads(first)["t"] - began)


def main(clients: list[str]) -> int:
    targets = Targets()
    _adopt_orphans()
    with running(GAP_MS) as url:
        rounds: list[dict[str, float]] = []
        while len(rounds) < ROUNDS:
            rounds.append({client: cost(client, url) for client in clients})
            figures = ", ".join(f"{client} {value:.1f}" for client, value in rounds[-1].items())
            print(f"Round {len(rounds)}: {figures}", flush=True)
        starts = [first_request_seconds(url) for _ in range(5)]
    for client in clients:
        costs = sorted(each[client] for each in rounds)
        print(f"{client}: {median(costs):.1f} CPU µs a token ({costs[0]:.1f} to {costs[-1]:.1f})")
        if client in PYTHON_PEERS and "repro" in clients:
            ratios = sorted(each[client] / each["repro"] for each in rounds)
            spread = f"{ratios[0]:.1f}x to {ratios[-1]:.1f}x"
            targets.ratio(f"repro is cheaper by {spread}, in the median", median(ratios), CHEAPER)
    words = f"first request after {median(starts):.2f} s, target {FIRST_REQUEST_SECONDS:g} s"
    targets.require(words, median(starts) <= FIRST_REQUEST_SECONDS)
    return targets.status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["repro", *peers.INSTALLS]))
