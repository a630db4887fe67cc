"""Other load generators, each installed into ~/.cache/repro-servers on its first use."""

import os
import subprocess
import sys
import urllib.request
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "repro-servers"
# Each entry is one call of pip. The Rust clients need none of their server's dependencies.
INSTALLS = {
    "aiperf": ["aiperf==0.13.0"],
    "guidellm": ["torch==2.13.0", "guidellm==0.8.1"],
    "vllm-rs": ["--no-deps --no-compile vllm==0.35.0"],
    "sglang-bench": ["--no-deps --no-compile sglang==1.0.1"],
}
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def program(name: str) -> list[str]:
    """Returns the words that start this client."""
    prefix = CACHE / f"{name}-{INSTALLS[name][-1].partition('==')[2]}"
    if not (prefix / ".complete").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", prefix], check=True)
        for words in INSTALLS[name]:
            subprocess.run([prefix / "bin/pip", "install", "-qq", *words.split()], check=True)
        (prefix / ".complete").touch()
    (packages,) = prefix.glob("lib/*/site-packages")
    if name == "vllm-rs":
        return [str(packages / "vllm/vllm-rs"), "bench", "serve"]
    if name == "sglang-bench":  # Importing it through its package would need all of SGLang.
        start = (
            "import sys; sys.path[0] = sys.argv[1]; import _bench; _bench.run_argv(sys.argv[1:])"
        )
        return [
            str(prefix / "bin/python"),
            "-c",
            start,
            str(packages / "sglang/srt/rust_extensions"),
        ]
    return [str(prefix / "bin" / name)]


def tokenizer() -> Path:
    folder = CACHE / "smollm2-tokenizer"
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        if not (folder / name).exists():
            with urllib.request.urlopen(
                f"https://huggingface.co/{TOKENIZER}/resolve/main/{name}"
            ) as page:
                (folder / name).write_bytes(page.read())
    return folder
