"""Guards a resumable folder against other processes, foreign files and changed options."""

import contextlib
import fcntl
import os
import re
import shutil
from collections.abc import Collection, Iterator, Mapping
from itertools import count
from pathlib import Path

from repro.core.record import (
    EVENTS,
    REPORT,
    REQUESTS,
    RUN,
    SAMPLES,
    SERVER_LOG,
    SUMMARY,
    RecordError,
    write_json,
)

RUN_FILES = (RUN, REQUESTS, EVENTS, SAMPLES, SERVER_LOG, SUMMARY, REPORT)


@contextlib.contextmanager
def explaining_os_errors() -> Iterator[None]:
    """Turns an OSError into a RecordError. A full disk can fail any library's temporary file."""
    try:
        yield
    except OSError as error:
        where = f"use {error.filename}" if error.filename else "go on"
        raise RecordError(f"Cannot {where}: {error.strerror or error}.") from error


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    with explaining_os_errors():
        folder.mkdir(parents=True, exist_ok=True)
        handle = os.open(folder, os.O_RDONLY)
        try:
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise RecordError(f"Another repro is at work in {folder}.") from error
            except OSError:
                pass  # Some network file systems have no locks.
            yield
        finally:
            os.close(handle)


def begin(path: Path, fresh: object) -> None:
    """Writes the file that marks a folder as ours, unless it already exists."""
    if not os.path.lexists(path):
        require_only(path.parent, [path.name])
        write_json(path, fresh)


def require_same(
    folder: Path, what: str, was: Mapping[str, object], now: Mapping[str, object]
) -> None:
    if changed := [name for name in {**was, **now} if was.get(name) != now.get(name)]:
        raise RecordError(
            f"{folder} holds {what} that differs from this one in: "
            f"{', '.join(changed).replace('_', '-')}. Give the same options to resume it, or "
            "another --out."
        )


def move_run_aside(folder: Path) -> Path:
    """Moves the run's files into a new folder next to this one, and returns it."""
    require_only(folder, RUN_FILES)
    whole = folder.resolve()
    names = (whole.with_name(f"{whole.name}.{number}") for number in count(1))
    aside = next(name for name in names if not os.path.lexists(name))
    aside.mkdir()
    # `run.json` moves last. If we were killed, files left without it would look foreign.
    for path in sorted(folder.iterdir(), key=lambda path: path.name == RUN):
        shutil.move(path, aside)
    return aside


def require_only(folder: Path, names: Collection[str]) -> None:
    """Refuses a folder that holds anything but these files and their half-written drafts."""
    if any(re.sub(r"^\.(.+)\.\d+$", r"\1", path.name) not in names for path in folder.iterdir()):
        raise RecordError(f"{folder} holds other things. Give --out a new or empty folder.")
