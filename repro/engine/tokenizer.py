"""Text to tokens and back, and the checkpoint's chat template."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a printable byte as itself, and the others from U+0100 up."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(b): b for b in printable} | {chr(256 + n): b for n, b in enumerate(others)}


class ChatTemplate:
    def __init__(self, folder: Path) -> None:
        environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        # Jinja's own filter sorts keys and escapes for HTML.
        environment.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
        self._template = environment.from_string(
            (folder / "chat_template.jinja").read_text("utf-8")
        )

    def render(
        self, messages: Sequence[Any], tools: Sequence[Any] = (), open_reply: bool = True
    ) -> str:
        return self._template.render(
            messages=messages, tools=tools, add_generation_prompt=open_reply
        )


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self._inner = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.template = ChatTemplate(folder)
        alphabet, added = _byte_alphabet(), self._inner.get_added_tokens_decoder()
        self.special = frozenset(token for token, entry in added.items() if entry.special)
        self._bytes = {
            token: text.encode() if token in added else bytes(alphabet[char] for char in text)
            for text, token in self._inner.get_vocab().items()
        }

    def encode(self, text: str) -> list[int]:
        # The batch call releases the GIL, so a long prompt does not stall running streams.
        (encoding,) = self._inner.encode_batch_fast([text], add_special_tokens=False)
        ids: list[int] = encoding.ids
        return ids

    def token_bytes(self, token: int) -> bytes:
        return self._bytes.get(token, b"")

    def decode(self, tokens: Sequence[int]) -> str:
        return b"".join(map(self.token_bytes, tokens)).decode(errors="replace")
