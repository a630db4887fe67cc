"""Faults in a saved log, kernel or engine or both, read as a stream."""

import gzip
from collections.abc import Iterator
from io import BufferedReader

from monitors.logs.fatal_lines import Fatal, FatalReader
from monitors.logs.kernel_lines import KernelFinding, KernelReader
from monitors.logs.lines import LineSplitter, plain


def _lines(file: BufferedReader) -> Iterator[str]:
    stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    splitter, has_newlines = LineSplitter(), False
    while data := stream.read1(1 << 20):
        # A lone CR is a progress bar's, unless the file has no other line ending.
        has_newlines = has_newlines or b"\n" in data
        yield from splitter.feed(data if has_newlines else data.replace(b"\r", b"\n"))
    yield from splitter.flush()


def scan(file: BufferedReader) -> Iterator[KernelFinding | Fatal]:
    """An engine's fatal error comes out when its last line has passed."""
    kernel, engine = KernelReader(), FatalReader()
    for number, line in enumerate(map(plain, _lines(file)), 1):
        found = kernel.feed(number, line)
        yield from found
        if not any(finding.line == number for finding in found):
            yield from engine.feed(number, line)
    yield from kernel.flush()
    yield from engine.flush()
