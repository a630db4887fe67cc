import shlex
import sys
from pathlib import Path

UNRULY = [sys.executable, "-I", "-S", str(Path(__file__).with_name("unruly_server.py"))]


def launch(mode, *more):
    return "--launch", f"exec {shlex.join(UNRULY)} {{port}} {shlex.join([mode, *map(str, more)])}"


def noted(summary):
    return "\n".join(note["text"] for note in summary["notes"])
