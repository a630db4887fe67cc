"""Option values as people type them: `1h30m`, `200k`, `localhost:8000/v1`."""

import json
import os
import re
from collections.abc import Callable
from typing import Any

import click

_NUMBER = r"\d+(?:\.\d+)?|\.\d+"
JSON_CHARS = 1 << 20
SHOWN_CHARS = 200
_UNITS = {
    0.001: "ms",
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86400: "d day days",
}
_SECONDS = {name: seconds for seconds, names in _UNITS.items() for name in names.split()}
_PART = re.compile(rf"({_NUMBER}) *({'|'.join(sorted(_SECONDS, key=len, reverse=True))}) *")


class Parsed(click.ParamType):  # type: ignore[type-arg]
    """A click type made from a function, whose ValueError says what to type instead."""

    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if isinstance(value, dict):  # A table in a config file.
            value = json.dumps(value, default=str)
        elif isinstance(value, list | tuple):
            value = ",".join(map(str, value))
        try:
            return self._parse(str(value).strip())
        except ValueError as error:
            may_hold_key = self.name in ("header", "variable")
            shown = "" if may_hold_key else f"{str(value)[:SHOWN_CHARS]!r}: "
            self.fail(f"{shown}{error}.", param, ctx)


class UserPath(click.Path):
    """A path whose `~` is expanded. No shell does that in a config file or in `--log=~/x`."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(_expanded(os.fspath(value)), param, ctx)


def _expanded(path: str) -> str:
    return os.path.expanduser(path)  # noqa: PTH111 (Path's version raises for an unknown user.)


def _duration(text: str) -> float:
    text = f"{text}s" if re.fullmatch(_NUMBER, text) else text.lower()
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in _PART.findall(text))
    if _PART.sub("", text) or not 0 < seconds < 1e10:
        raise ValueError("give a time above zero, such as 90s, 10m or 1h30m")
    return seconds


def _count(text: str) -> int:
    bare = re.sub(r"[,_](?=\d{3}(?!\d))", "", text.lower())
    match = re.fullmatch(rf"((?:{_NUMBER})(?:e\d)?) *([kmb]?)", bare)
    sizes = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9}
    count = round(float(match[1]) * sizes[match[2]], 4) if match else 0
    if not 1 <= count < 1e15 or count != int(count):
        raise ValueError("give a whole number above zero, such as 5000, 200k or 1.5m")
    return int(count)


def _url(text: str) -> str:
    from repro.client.http import base_url

    return base_url(text)


def _header(text: str) -> str:
    if not (match := re.fullmatch(r"([\w!#$%&'*+.^`|~-]+) *: *([ -~]*)", text, re.A)):
        raise ValueError("write it as 'Name: value', in ASCII")
    return f"{match[1]}: {match[2]}"


def _variable(text: str) -> str:
    if not re.match(r"[A-Za-z_]\w*=", text, re.A):
        raise ValueError("write it as NAME=VALUE")
    return text


def _objective(text: str) -> str:
    from repro.core import objectives

    return objectives.parse(text).text


def _levels(text: str) -> tuple[int, ...]:
    parts = _names(text)
    if not parts or not all(part.isdecimal() and 1 <= int(part) <= 10_000 for part in parts):
        raise ValueError("give numbers from 1 to 10000, with commas, such as 32,64,128")
    return tuple(sorted(set(map(int, parts))))


def _json_object(text: str) -> dict[str, Any]:
    from repro.workloads.files.input_file import TOO_DEEP, is_too_deep

    remedy = "give a JSON object, such as '{\"top_k\": 20}'"
    if len(text) > JSON_CHARS:
        raise ValueError(f"it is longer than the limit of {JSON_CHARS >> 20} MiB")
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except RecursionError as error:
        raise ValueError(f"it is {TOO_DEEP}") from error
    except ValueError as error:
        raise ValueError(f"{getattr(error, 'msg', error)}; {remedy}") from error
    if is_too_deep(value):
        raise ValueError(f"it is {TOO_DEEP}")
    if not isinstance(value, dict):
        raise ValueError(remedy)
    return value


def _names(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, (name.strip() for name in text.split(",")))))


def _workloads(text: str) -> tuple[str, ...]:
    from repro.workloads.catalogue import NAMES

    names = _names(text)
    if not names or not all(name in (*NAMES, "all") or name.endswith(".py") for name in names):
        raise ValueError(f"choose from {', '.join(NAMES)}, all, or a file that ends in .py")
    return tuple(map(_expanded, names))


DURATION, COUNT, URL = Parsed("time", _duration), Parsed("count", _count), Parsed("url", _url)
HEADER, JSON_OBJECT = Parsed("header", _header), Parsed("json", _json_object)
KEY = Parsed("key", str)  # This strips the CR that an env file may leave.
VARIABLE, LEVELS = Parsed("variable", _variable), Parsed("levels", _levels)
OBJECTIVE = Parsed("objective", _objective)
NAMES, WORKLOAD_NAMES = Parsed("list", _names), Parsed("names", _workloads)
