"""Faults in a saved log, kernel or engine or both, read as a stream."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable, Iterator
from io import BufferedIOBase, BufferedReader

from monitors.logs import fatal_lines, kernel_lines
from monitors.logs.fatal_lines import Fatal, FatalReader
from monitors.logs.kernel_lines import KernelFinding, KernelReader
from monitors.logs.lines import LineSplitter, plain
from monitors.logs.sieve import Sieve

BLOCK_BYTES = 1 << 18
PACKED: dict[bytes, Callable[[BufferedReader], BufferedIOBase]] = {
    b"\x1f\x8b": lambda file: gzip.GzipFile(fileobj=file),
    b"BZh": bz2.BZ2File,
    b"\xfd7zXZ": lzma.LZMAFile,
}
# Read as text, these would pass for a log with no fault in it.
NOT_TEXT = {
    b"PK\x03\x04": "it is a zip archive; pipe `unzip -p FILE` into `repro scan -`",
    b"\x28\xb5\x2f\xfd": "it is packed with zstd; pipe `zstdcat FILE` into `repro scan -`",
    b"7z\xbc\xaf": "it is a 7z archive; unpack it first",
    b"LPKSHHRH": "it is a binary journal; pipe `journalctl --file FILE` into `repro scan -`",
    b"\x7fELF": "it is a program or a core dump; give a log",
    b"\x89PNG": "it is a picture; give the log as text",
    b"%PDF": "it is a PDF; give the log as text",
}


class UnreadableError(Exception):
    """The message says why, and what to do."""


def _blocks(file: BufferedReader) -> Iterator[list[str]]:
    head = file.peek(8)
    for magic, remedy in NOT_TEXT.items():
        if head.startswith(magic):
            raise UnreadableError(remedy)
    unpack = next((PACKED[magic] for magic in PACKED if head.startswith(magic)), None)
    stream, splitter = unpack(file) if unpack else file, LineSplitter(saved=True)
    try:
        while data := stream.read1(BLOCK_BYTES):
            yield splitter.feed(data)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        yield splitter.flush()
        cause = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
        raise UnreadableError(cause) from error
    yield splitter.flush()


class Scanner:
    def __init__(self) -> None:
        self._kernel, self._engine = KernelReader(), FatalReader()
        self._sieve = Sieve([*kernel_lines.OPENERS, *fatal_lines.OPENERS])
        self._before = 0  # The lines of earlier blocks.

    def feed(self, lines: list[str]) -> Iterator[KernelFinding | Fatal]:
        """Between incidents, only the lines that could open one are read."""
        at = 0
        for picked in (*self._sieve.pick(lines), len(lines)):
            while at <= min(picked, len(lines) - 1):
                if at < picked and self._kernel.idle and self._engine.idle:
                    at = picked
                    continue
                yield from self.read(self._before + at + 1, lines[at])
                at += 1
        self._before += len(lines)

    def read(self, number: int, line: str) -> Iterator[KernelFinding | Fatal]:
        found = self._kernel.feed(number, line := plain(line))
        yield from found
        if not any(finding.line == number for finding in found):
            yield from self._engine.feed(number, line)

    def flush(self) -> list[KernelFinding | Fatal]:
        return [*self._kernel.flush(), *self._engine.flush()]


def scan(file: BufferedReader) -> Iterator[KernelFinding | Fatal]:
    """An engine's fatal error comes out when its last line has passed."""
    scanner = Scanner()
    try:
        for lines in _blocks(file):
            yield from scanner.feed(lines)
    except UnreadableError:
        yield from scanner.flush()  # The machine may have gone down while the file was written.
        raise
    yield from scanner.flush()
