"""Writes the commands that a verdict suggests, so that each can be pasted into a shell."""

import json
import re
import shlex
from collections.abc import Iterable, Iterator

from msgspec.structs import asdict

from repro.analysis.privacy import is_redacted
from repro.analysis.privacy.recording import public_options
from repro.analysis.privacy.redactor import Redactor
from repro.core.options import TRAFFIC_FILES, Options

# These options name the server, and these the traffic of a soak.
SERVER = (
    "defect", "launch", "url", "env", "header", "ready_timeout", "stop", "log", "log_cmd",
    "kernel_log_cmd", "gpus", "served_model", "extra_body", "hang_after",
)  # fmt: skip
TRAFFIC = (
    "workload", *TRAFFIC_FILES, "raw", "shots", "concurrency", "seed", "max_tokens",
    "max_context", "check", "reference", "max_kl", "ignore", "duration", "tokens",
)  # fmt: skip
WITH_COMMAS = ("gpus", "workload")


def _spelled(options: Options, names: Iterable[str]) -> Iterator[str]:
    for name in names:
        flag, value = f"--{name.replace('_', '-')}", getattr(options, name)
        if value is True:
            yield flag
        elif isinstance(value, tuple | list):
            for item in [",".join(value)] if value and name in WITH_COMMAS else value:
                yield from (flag, item)
        elif isinstance(value, float):
            yield from (flag, f"{value:.10g}")
        elif value or (name == "seed" and value is not None):
            yield from (flag, json.dumps(value) if isinstance(value, dict) else str(value))


def _quoted(word: str) -> str:
    """A suggestion stands on one line between backticks, so neither may be in it."""
    word = re.sub(r" *\\\n *", " ", word.strip())
    if not re.search(r"[`\x00-\x1f]|  ", word):
        return shlex.quote(word)
    return "$'{}'".format(re.sub(r"[`'\\\x00-\x1f]|(?<= ) ", lambda m: rf"\x{ord(m[0]):02x}", word))


def on_its_server(options: Options, *words: str, traffic: bool = False) -> str:
    """Adds the run's server to a command's `words`, and with `traffic` its workloads and budget."""
    options = public_options(options, Redactor(asdict(options)))  # An old record may hold more.
    recorded_engine = words[0] in ("shrink", "replay") and not (options.launch or options.url)
    names = () if recorded_engine else (*SERVER, *(TRAFFIC if traffic else ()))
    rest = [*_spelled(options, (n for n in names if f"--{n.replace('_', '-')}" not in words))]
    rest += ["--stress"] * (options.stress and words[0] in ("soak", "explain"))
    # A model's folder and a secret are never taken from a record.
    given_anew = any(flag.startswith("--model") or is_redacted(flag) for flag in options.flags)
    rest += ["--", *options.flags] if options.flags and (given_anew or not recorded_engine) else []
    return " ".join(["repro", *map(_quoted, (*words, *rest))])
