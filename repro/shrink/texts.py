"""The texts of request bodies, and their parts: what several open with, and what only repeats."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from os.path import commonprefix

from repro.core.request import Json
from repro.core.trace import key_of

LONG = 240  # A text of more characters than this cannot be read at a glance.
LEAST_SHARED = 12
# Each is one token in any vocabulary.
FILLERS = (" the", " and", " of", " to", " in", " is", " for", " on", " it", " that", " as", " at")
_RUN = re.compile(r"( [a-z]{1,8})\1{11,}")


def of(body: Json) -> list[str]:
    found: list[str] = []

    def note(text: str) -> str:
        found.append(text)
        return text

    rewritten(body, note)
    return found


def rewritten(body: Json, edit: Callable[[str], str]) -> Json:
    def within(value: object) -> object:
        if isinstance(value, list):
            return [within(item) for item in value]
        if isinstance(value, dict):
            return value | {k: within(value[k]) for k in ("content", "text") if k in value}
        return edit(value) if isinstance(value, str) else value

    return body | {
        name: within(body[name]) for name in ("messages", "prompt", "input") if name in body
    }


def runs(text: str) -> list[tuple[str, int]]:
    """The text as pieces, each with the times that it repeats."""
    pieces, at = [], 0
    for match in _RUN.finditer(text):
        pieces += [(text[at : match.start()], 1), (match[1], len(match[0]) // len(match[1]))]
        at = match.end()
    return [(piece, times) for piece, times in (*pieces, (text[at:], 1)) if piece]


def written_length(text: str) -> int:
    return sum(len(piece) for piece, _ in runs(text))


def tokens(text: str, tokens_per_char: float) -> float:
    return sum(times if times > 1 else len(piece) * tokens_per_char for piece, times in runs(text))


def prompt_tokens(body: Json, tokens_per_char: float) -> int:
    """An estimate of the prompt's length, with its tools."""
    ids = len(prompt) if isinstance(prompt := body.get("prompt"), list) else 0
    tools = len(key_of(body.get("tools", ""))) * tokens_per_char
    return round(ids + tools + sum(tokens(text, tokens_per_char) for text in of(body)))


@dataclass(frozen=True)
class Segment:
    """A stretch that is the same in every text which has it, at the same place."""

    before: str
    text: str

    def is_in(self, whole: str) -> bool:
        return whole.startswith(self.before) and whole.startswith(self.text, len(self.before))

    def replaced(self, whole: str, new: str) -> str:
        rest = whole[len(self.before) + len(self.text) :]
        return self.before + new + rest if self.is_in(whole) else whole


def segments(all_texts: Iterable[str]) -> dict[str, list[Segment]]:
    """Each text, cut where others part from it. An edit to a segment keeps their shared prefix."""
    found: dict[str, list[Segment]] = {text: [] for text in all_texts}
    groups = [(sorted(found), 0)] if found else []
    while groups:
        group, start = groups.pop()
        shared = commonprefix([group[0], group[-1]])
        end = len(shared)
        if len(group[0]) > end:  # They may differ inside a word.
            end = max(start, shared.rfind(" "))
        if end - start >= LEAST_SHARED or len(group[0]) == end > start:
            segment, start = Segment(shared[:start], shared[start:end]), end
            for text in group:
                found[text].append(segment)
        longer = (text for text in group if len(text) > len(shared))
        groups += [(list(part), start) for _, part in groupby(longer, itemgetter(len(shared)))]
    return found
