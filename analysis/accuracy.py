"""Whether a reply gives the answer that a prompt file expects."""

import re
from decimal import Decimal

from workloads.kit import probes
from workloads.types import Reply

_NUMBER = re.compile(r"(?<![\w.])-?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?")


def _words(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.casefold()))


def is_right(reply: Reply, expected: str) -> bool:
    """A number must be the first after `####`, or else the last. Other answers must be said."""
    answer = probes.answer_of(reply)
    if _NUMBER.fullmatch(expected := expected.strip().lstrip("$")):
        _, marked, after = answer.partition("####")
        numbers = _NUMBER.findall(after)[:1] if marked else _NUMBER.findall(answer)[-1:]
        return [Decimal(n.replace(",", "")) for n in numbers] == [
            Decimal(expected.replace(",", ""))
        ]
    if re.fullmatch("[A-J]", expected):  # A choice. "A" is also a word, so it must stand apart.
        choices = re.findall(r"\b([A-J])\b(?![ '][a-z])", answer)
        return choices[-1:] == [expected]
    return (
        f" {_words(expected)} " in f" {_words(answer)} " if _words(expected) else expected in answer
    )
