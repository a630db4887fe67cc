"""The text between a model's tool-call tags: JSON as ours writes it, or Qwen3.5's XML."""

import json
import re
from typing import Any

import msgspec

FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
PYTHON_WORDS = {"True": True, "False": False, "None": None}


def parse_call(text: str, tools: list[dict[str, Any]]) -> dict[str, str] | None:
    """The call as the API gives it, or None if the text is not one."""
    if found := FUNCTION.fullmatch(text):
        name, body = found.groups()
        values = {
            key: _typed(raw, _schema(tools, name, key)) for key, raw in PARAMETER.findall(body)
        }
        return {"name": name, "arguments": json.dumps(values, ensure_ascii=False)}
    match json_or_text(text):
        case {"name": str(name), "arguments": dict(values)}:
            return {"name": name, "arguments": json.dumps(values, ensure_ascii=False)}
    return None


def json_or_text(text: str) -> Any:
    """Stricter than `json.loads`, whose lone surrogates could be neither tokenised nor sent."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return text


def _schema(tools: list[dict[str, Any]], name: str, key: str) -> object:
    for tool in tools:
        match tool:
            case {"function": {"name": own, "parameters": {"properties": dict(fields)}}} if (
                own == name
            ):
                return fields.get(key)
    return None


def _typed(raw: str, schema: object) -> object:
    """XML has only text, so the tool's schema says which values are something else."""
    match schema:
        case None | {"type": "string" | ["string", *_]} | {"anyOf": [{"type": "string"}, *_]}:
            return raw
    return PYTHON_WORDS.get(raw, json_or_text(raw))
