"""The command line, as a child that is interrupted when its caller ends, however that does."""

import os
import signal
import threading

from repro.cli import main


def _follow_caller() -> None:
    os.read(0, 1)  # A pipe that only the caller holds open.
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_follow_caller, daemon=True).start()
    main(prog_name="repro")
