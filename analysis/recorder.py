"""Writes a run folder as things happen, with secrets left out."""

import contextlib
import os
from pathlib import Path

import msgspec
from msgspec.structs import replace

from analysis import record
from analysis.privacy import Redactor
from analysis.record import Ended, Item, RecordError, RunInfo, Started
from monitors.types import Event, Sample

FILES = {
    Started: record.REQUESTS,
    Ended: record.REQUESTS,
    Event: record.EVENTS,
    Sample: record.SAMPLES,
}


def write_whole(path: Path, data: bytes) -> None:
    """A reader finds the old file or the new, never a part. A link is replaced, not followed."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise RecordError(f"Cannot write {path}: {error.strerror}.") from error


def write_json(path: Path, value: object) -> None:
    write_whole(path, msgspec.json.format(msgspec.json.encode(value)) + b"\n")


class Recorder:
    """A failed write is kept in `error` and not raised, as it may happen inside any monitor."""

    def __init__(self, folder: Path, redactor: Redactor) -> None:
        self.folder, self._redact = folder, redactor
        self.error: RecordError | None = None
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if any(folder.iterdir()):
                raise RecordError(f"{folder} is not empty. Give --out a new or empty folder.")
            names = {*FILES.values(), record.SERVER_LOG}
            self._files = {name: (folder / name).open("xb") for name in names}
        except OSError as error:
            raise RecordError(f"Cannot make the run folder {folder}: {error.strerror}.") from error

    def describe(self, info: RunInfo) -> None:
        try:
            write_json(self.folder / record.RUN, self._redact.tree(msgspec.to_builtins(info)))
        except RecordError as error:
            self.error = self.error or error

    def add(self, item: Item) -> None:
        """Redacts in place, so that live checks see exactly what a later reader will."""
        if isinstance(item, Event):
            item.text, item.data = self._redact(item.text), self._redact.tree(item.data)
        elif isinstance(item, Started) and item.request.verbatim:  # A gateway's log may hold keys.
            item.request = replace(item.request, params=self._redact.tree(item.request.params))
        elif isinstance(item, Ended):
            reply = item.reply
            reply.error = reply.error and self._redact(reply.error)
            reply.malformed = reply.malformed and self._redact(reply.malformed)
            reply.text, reply.reasoning = map(self._redact.known, (reply.text, reply.reasoning))
        self._append(FILES[type(item)], msgspec.json.encode(item))

    def log(self, line: str) -> None:
        self._append(record.SERVER_LOG, self._redact(line).encode(errors="replace"))

    def sync(self) -> None:
        """To the disk itself: the machine may go down with its GPU. Slow, but thread-safe."""
        for file in self._files.values():
            with contextlib.suppress(OSError, ValueError):
                os.fsync(file.fileno())

    def close(self) -> None:
        for file in self._files.values():
            with contextlib.suppress(OSError):
                file.close()

    def _append(self, name: str, line: bytes) -> None:
        file = self._files[name]
        try:
            if not file.closed:
                file.write(line + b"\n")
                file.flush()
        except OSError as error:
            self.error = self.error or RecordError(f"Cannot write {file.name}: {error.strerror}.")
