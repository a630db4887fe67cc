"""Run folders and reports go to strangers. Secrets never reach the folder; the report also masks
what identifies a machine or a person."""

import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import urlsplit

from analysis.record import RunInfo

REDACTED = "[redacted]"
SHORTEST_SECRET = 6  # Replacing a key such as "x" everywhere would wreck the text round it.
_NAME = r"(?:api[-_]?keys?|(?:hf|access|auth|session)[-_]token|secret|password|authorization)"
SECRET_NAME = re.compile(rf"{_NAME}$|^(?:--)?token$|(?-i:_(?:KEY|TOKEN))$", re.I)
# Fields that hold our own words, which checks read. Ollama's own examples use the key "ollama".
OWN_WORDS = ("dialect", "cause", "owner", "name", "workload", "command")
_SECRETS = re.compile(
    r"(?P<lead>\b(?:Bearer|Basic) +(?=[\w.~+/=-]{8})"
    rf"|(?i:{_NAME})['\"]?(?:=|: ?)|--[\w-]{{0,60}}(?i:{_NAME}) +|\b[A-Z][A-Z_]*_(?:KEY|TOKEN)="
    r"|--token[ =]+|(?<=://)(?=[^\s/@]+@))"
    r"(?!None\b|null\b|\[redacted\]|Bearer |Basic )"
    r"(?P<secret>\[[^\]]*\]|'[^']+'|\"[^\"]+\"|(?<=://)[^\s/@]+|[^\s,'\")}]+)"
    r"(?P<more>(?: +(?=[^\s/]*\d)\w[\w.~+=-]{7,}(?!\S))*)"  # vLLM takes several keys.
    r"|\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{16,})"
)
_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_MASKS = (
    (re.compile(r"\b(GPU|MIG)-[0-9a-f]{8}(?:-[0-9a-f]{4,12}){0,4}", re.I), r"\1-[uuid]"),
    (re.compile(r"(serial(?: number)?(?: is|:|=) *)\w+", re.I), r"\1[serial]"),
    (
        re.compile(
            r"(?<![\w.])(?:/home|/Users)/[^/\s'\"]+|(?<![\w.])/root\b|[A-Z]:\\Users\\[^\\\s]+"
        ),
        "~",
    ),
    (re.compile(r"(\d\d:\d\d:\d\d\S* )[\w.-]+( (?:kernel|[\w.-]+\[\d+\]): )"), r"\1[host]\2"),
    (  # llama.cpp's timestamps have four parts too, and a level after them.
        re.compile(rf"(?<![\w.])(?!127\.|0\.){_OCTET}(?:\.{_OCTET}){{3}}(?![\w.]*\w| [DIWE] )"),
        "[address]",
    ),
)


class Redactor:
    def __init__(self, secrets: Iterable[str] = (), commands: Iterable[str] = ()) -> None:
        """`commands` are searched for secrets, which a server may echo in any form."""
        known = set(secrets)
        for match in (match for command in commands for match in _SECRETS.finditer(command)):
            secret = match["secret"] or match[0]
            word = (
                secret if secret[0] in "'\"" else re.split("[;&|]", secret)[0]
            )  # As a shell ends it.
            known |= {secret.strip("'\""), word.strip("'\""), *(match["more"] or "").split()}
        self._known = sorted((s for s in known if len(s) >= SHORTEST_SECRET), key=len, reverse=True)

    def known(self, text: str) -> str:
        for secret in self._known:
            text = text.replace(secret, REDACTED)
        return text

    def __call__(self, text: str) -> str:
        return _SECRETS.sub(lambda match: (match["lead"] or "") + REDACTED, self.known(text))

    def tree(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._field(key, item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            # In a list of flags, a secret is the item after its flag.
            before = ["", *(item if str(item).startswith("--") else "" for item in value)]
            return [self._field(key, item) for key, item in zip(before, value, strict=False)]
        return self(value.encode(errors="replace").decode()) if isinstance(value, str) else value

    def _field(self, key: str, value: Any) -> Any:
        if key in OWN_WORDS and isinstance(value, str):
            return value
        return REDACTED if value and SECRET_NAME.search(key) else self.tree(value)


def hosts_of(info: RunInfo) -> list[str]:
    names = [str(info.hardware.get("host") or "")]
    if info.remote:
        names.append(urlsplit(str(info.options.get("url"))).hostname or "")
    short = [name.partition(".")[0] for name in names if name[:1].isalpha()]
    return [name for name in names + short if name and name != "localhost"]


def mask(text: str, hosts: Iterable[str]) -> str:
    for pattern, replacement in _MASKS:
        text = pattern.sub(replacement, text)
    for host in hosts:
        text = re.sub(rf"(?<![\w.-]){re.escape(host)}(?![\w-])", "[host]", text)
    return text
