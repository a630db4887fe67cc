import shlex
import sys
from pathlib import Path

MOCK = [sys.executable, str(Path(__file__).with_name("mock_server.py"))]


def launch(mode):
    return "--launch", f"{shlex.join(MOCK)} {{port}} {mode}"
