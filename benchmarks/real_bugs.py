"""Soaks real servers that have known bugs, and shrinks each bug that is found to a script.

Usage: python -m benchmarks.real_bugs [--out FOLDER] [--seed N] [--no-shrink] [NAME ...]
A run that is already in the folder is not made again. The exit status is 1 if a bug is missed.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from repro import api

SERVERS = Path(__file__).parents[1] / "tests" / "servers"
SECONDS = 120
TOOLS = "--chat-template-file tools.jinja"
NGRAMS = "--spec-ngram-size-n 12 --spec-ngram-size-m 16 --spec-ngram-min-hits 1 --draft-max 32"


class Bug(NamedTuple):
    name: str
    launch: str
    signature: str  # A pattern for the signatures that name this bug.


def llama(build: int, model: str, flags: str) -> str:
    return f"{SERVERS}/tiny/llama.sh {build} {model} {{port}} {flags}"


def ollama(version: str, model: str) -> str:
    return f"{SERVERS}/tiny/ollama.sh {version} {model} {{port}}"


SGLANG = f"{SERVERS}/engines/sglang-server.sh {{port}}"
# A number in a name is that of the public report.
BUGS = (
    Bug("llama-16104", llama(6441, "varied", f"-c 4096 --jinja {TOOLS}"), "`error:` field"),
    Bug("llama-17118", llama(6999, "varied", "-c 2048"), "^crash:.*pos_min"),
    Bug("llama-19051", llama(7700, "varied", "-c 8192 -np 1"), ":escapes in a schema"),
    Bug(
        "llama-21233",
        llama(8224, "llama", f"-c 8192 -np 1 --spec-type ngram-map-k4v {NGRAMS}"),
        "^crash:.*ngram",
    ),
    Bug(
        "llama-21815",
        llama(9222, "varied", "-c 2048 -np 1 --context-shift --spec-type ngram-map-k"),
        "^crash:.*ngram",
    ),
    Bug("llama-22072", llama(9222, "varied", f"-c 16384 -np 2 {TOOLS}"), ":cut-off call"),
    Bug("llama-24496", llama(9222, "varied", "-c 32768 -np 2 --metrics"), ":leaving a whole"),
    Bug(
        "llama-25913",
        llama(8646, "hybrid", "-c 8192 -np 1 --cache-ram 0 --slot-save-path slots"),
        ":save and restore",
    ),
    Bug(
        "llama-26207",
        llama(
            9222, "varied", "-c 4096 -np 1 --lora lora1.gguf,lora2.gguf --lora-init-without-apply"
        ),
        "^divergence:LoRA",
    ),
    Bug(
        "llama-27972",
        llama(
            9222,
            "varied",
            "-c 16384 -np 2 -md varied.gguf --spec-type draft-simple --spec-draft-p-min 0",
        ),
        ":logprobs",
    ),
    Bug("llama-invalid-diff", llama(7700, "varied", "-c 8192 -np 1"), "Invalid diff"),
    Bug(
        "ollama-10127",
        f"OLLAMA_NUM_PARALLEL=4 OLLAMA_CONTEXT_LENGTH=4096 {ollama('0.6.4', 'gemma3')}",
        "^crash:.*kv cache slot",
    ),
    Bug("ollama-cancel-hang", ollama("0.24.0", "varied"), "^hang:"),
    Bug("sglang-39842", f"MODEL=tiny {SGLANG}", ":(streamed )?logprobs"),
    Bug("sglang-window", f"MODEL=window {SGLANG} --page-size 16", "^divergence:"),
)


def measure(bug: Bug, folder: Path, seed: int, shrink: bool) -> tuple[bool, str]:
    """Returns whether the bug was found under one signature, and its row of the table."""
    if not (folder / "summary.json").exists():
        api.soak(launch=bug.launch, duration=SECONDS, seed=seed, out=folder, quiet=True)
    run = api.load(folder)
    faults = run.summary["faults"]
    if not (found := [f for f in faults if re.search(bug.signature, f["signature"])]):
        return False, f"| {bug.name} | Missed | | |"
    signature, script = found[0]["signature"], ""
    if shrink and not run.summary["shrink"]:
        command = ["shrink", str(folder), "--launch", bug.launch, "--fault", signature]
        subprocess.run([sys.executable, "-m", "repro", *command], stdout=subprocess.DEVNULL)
    if shrunk := api.load(folder).summary["shrink"]:
        script = f"{shrunk['requests']} requests, {shrunk['faulted']} of {shrunk['boots']} boots"
    seconds = found[0]["found_seconds"] - run.events().query("kind == 'ready'").seconds.iloc[0]
    named = ", ".join(f"`{fault['signature'][:80]}`" for fault in found)
    return len(found) == 1, f"| {bug.name} | {named} | {seconds:.0f} | {script} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--out", type=Path, default=Path("runs/real-bugs"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-shrink", action="store_true")
    given = parser.parse_args()
    if unknown := set(given.names) - {bug.name for bug in BUGS}:
        parser.error(f"There is no bug named {unknown.pop()}.")
    print("| Bug | Signature | Seconds | Script |\n|---|---|---|---|", flush=True)
    missed = 0
    for bug in (bug for bug in BUGS if bug.name in given.names or not given.names):
        found, row = measure(
            bug, given.out / f"{bug.name}-{given.seed}", given.seed, not given.no_shrink
        )
        missed += not found
        print(row, flush=True)
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
