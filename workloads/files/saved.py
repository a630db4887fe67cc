"""Reads the files that users bring, however they were saved, as records with their line numbers."""

import codecs
import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_BETWEEN = re.compile(r"[\s,\x1e\ufeff]*")  # Files that were joined keep their byte order marks.
SEPARATORS = (",", "\t", ";", "|")
HEADER_WITHIN = 10  # Lines: a title may stand above the header.
RECORD_KEYS = {"prompt", "messages", "question", "problem", "instruction", "conversations", "body"}
WRAPPERS = ("data", "rows", "records", "items", "examples", "requests", "prompts")


class InputError(Exception):
    """A file cannot be used. The message names the file, the line and the cause."""


@dataclass(frozen=True)
class Entry:
    path: Path
    line: int
    value: Any

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.path}, line {self.line}: {cause}.")


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(
            f"Cannot read {path}: {getattr(error, 'strerror', None) or error}."
        ) from error
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: this is not UTF-8. Save the file as that."
        ) from error
    if "\0" in text:
        raise InputError(f"{path} is not text in UTF-8. Save it as that.")
    if not text.strip():
        raise InputError(f"{path} is empty.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def json_entries(path: Path, text: str) -> Iterator[Entry]:
    """The elements of an array, or values one after another, on one line each or on several."""
    decoder, line, counted = json.JSONDecoder(strict=False), 1, 0
    at, inside, records, texts = 0, False, 0, False
    while (at := _skip(text, at)) < len(text):
        line, counted = line + text.count("\n", counted, at), at
        if text[at] == "[]"[inside]:
            if texts and not inside:
                raise Entry(path, line, None).error("a record is an object or a text, not a list")
            at, inside = at + 1, not inside
            continue
        try:
            value, at = decoder.raw_decode(text, at)
            json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
        except (ValueError, RecursionError) as error:
            cause = (
                error.msg
                if isinstance(error, json.JSONDecodeError)
                else "a value that cannot be sent"
            )
            raise Entry(path, line, None).error(
                f"this record is not valid JSON ({cause})"
            ) from error
        whole = not inside and not records and _skip(text, at) == len(text)
        records, texts = records + 1, texts or (inside and isinstance(value, str))
        yield from (Entry(path, line, each) for each in (_unwrapped(value) if whole else [value]))
    if inside:
        raise Entry(path, line, None).error("the file ends inside its array, so it was cut short")


def _skip(text: str, at: int) -> int:
    match = _BETWEEN.match(text, at)
    return match.end() if match else at


def _unwrapped(value: Any) -> list[Any]:
    if isinstance(value, dict):
        for key in WRAPPERS:
            if isinstance(value.get(key), list) and not RECORD_KEYS & value.keys():
                return list(value[key])
    return [value]


def column_name(text: str) -> str:
    return re.sub(r"[\s-]+", "_", text.strip().lower())


def table_entries(path: Path, text: str, columns: Collection[str]) -> list[Entry] | None:
    """The rows under a header that has one of `columns`; None if there is no such header."""
    lines = text.split("\n")
    for start, header in enumerate(lines[:HEADER_WITHIN]):
        found = {
            sep: list(
                map(
                    column_name,
                    next(csv.reader([header], delimiter=sep, skipinitialspace=sep != "\t"), []),
                )
            )
            for sep in SEPARATORS
        }
        fitting = [sep for sep, names in found.items() if {*names} & {*columns}]
        if fitting:
            separator = max(fitting, key=lambda sep: len(found[sep]))
            filled = (
                sum(map(bool, map(str.strip, line.split(separator)))) for line in lines[:start]
            )
            if any(cells >= len(found[separator]) > 1 for cells in filled):
                return None  # What stands above is no title, so this is a row.
            return list(
                _rows(path, "\n".join(lines[start + 1 :]), start + 1, separator, found[separator])
            )
    return None


def _rows(path: Path, text: str, above: int, separator: str, names: list[str]) -> Iterator[Entry]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(
        io.StringIO(text),
        delimiter=separator,
        strict=True,
        skipinitialspace=separator != "\t",
    )
    while True:
        line = above + reader.line_num + 1
        try:
            row = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise Entry(path, line, None).error(f"its quotes do not match ({error})") from error
        entry = Entry(path, line, dict(zip(names, row, strict=False)))
        if any(cell.strip() for cell in row[len(names) :]):
            raise entry.error(
                f"{len(row)} cells under {len(names)} headings; quote text that holds {separator!r}"
            )
        if any(cell.strip() for cell in row) and list(map(column_name, row)) != names:
            yield entry
