"""Makes up valid JSON schemas, of the kinds that applications and MCP servers generate."""

from random import Random
from typing import Any

from repro.core.request import Json

KEYS = (
    "a",
    "b",
    "id",
    "type",
    "root",
    "user name",
    "x-y",
    "a.b",
    "größe",
    "名前",
    'say "hi"',
    "a\\b",
    "",
)
VALUES = (0, 1, -1, 1.5, True, None, "on", "", "a b", 'a"b', "a\\b", "\n", "größe 😀", "1")
FORMATS = ("date", "time", "date-time", "uuid", "email", "uri", "ipv4", "duration", "binary")
ATOMS = (
    "a", "ab", "é", "你", " ", "-", "/", '"', r"\.", r"\-", r"\/", r"\\", r"\+", r"\(", r"\$",
    r"\d", r"\w", r"\x41", r"\u00e9", "[a-c]", "[A-F0-9]", "[-_]", r"[\w.-]", r"[\d]", "[^a-z]",
    r"[\]\[]", "[à-ü]", ".",
)  # fmt: skip
REPEATS = ("", "", "", "", "?", "+", "*", "{2}", "{0}", "{1,3}", "{2,}", "{0,1}", "+?")
BOUNDS = (-100, -10, -1, 0, 1, 5, 9, 10, 19, 99, 100, 255, 1000, 2**31, 2**53 - 1)
DEEPEST = 3


def pattern(rng: Random, depth: int = 0) -> str:
    parts = []
    for _ in range(rng.randint(1, 3)):
        if depth < 2 and rng.random() < 0.2:
            branches = "|".join(pattern(rng, depth + 1) for _ in range(rng.randint(1, 2)))
            parts.append(f"({rng.choice(('', '?:'))}{branches}){rng.choice(('', '?'))}")
        else:
            parts.append(rng.choice(ATOMS) + rng.choice(REPEATS))
    return "".join(parts)


def _range(rng: Random, low: str, high: str, values: tuple[int, ...]) -> Json:
    bounds = dict(zip((low, high), sorted(rng.choices(values, k=2)), strict=True))
    return {name: bound for name, bound in bounds.items() if rng.random() < 0.7}


def _scalar(rng: Random) -> Json:
    choices: tuple[Json, ...] = (
        {"type": rng.choice(("string", "integer", "number", "boolean", "null"))},
        {"type": rng.sample(("string", "integer", "boolean", "null"), rng.randint(1, 3))},
        {"type": "string", "pattern": f"^{pattern(rng)}$"},
        {"type": "string", "pattern": rng.choice(("^", "")) + pattern(rng) + rng.choice(("$", ""))},
        {"type": "string", "format": rng.choice(FORMATS)},
        {"type": "string", **_range(rng, "minLength", "maxLength", (0, 1, 3, 8, 3000))},
        {"type": "integer", **_range(rng, "minimum", "maximum", BOUNDS)},
        {"type": "integer", "exclusiveMinimum": rng.choice(BOUNDS)},
        {"enum": rng.sample(VALUES, rng.randint(1, 3))},
        {"const": rng.choice(VALUES)},
        {},
    )
    return rng.choice(choices)


def _value(rng: Random, depth: int, names: list[str]) -> Any:
    if depth >= DEEPEST or rng.random() < 0.55:
        described = {"description": "What it is.", "default": None} if rng.random() < 0.1 else {}
        return _scalar(rng) | described

    def inner() -> Any:
        return _value(rng, depth + 1, names)

    match rng.choice(("object", "array", "tuple", "union", "allOf", "reference", "map")):
        case "array":
            sizes = _range(rng, "minItems", "maxItems", (0, 1, 2, 3, 2500))
            return {"type": "array", "items": inner(), **sizes}
        case "tuple":
            return {"type": "array", "prefixItems": [inner() for _ in range(rng.randint(1, 2))]}
        case "union":
            return {"anyOf": [inner() for _ in range(rng.randint(1, 3))]}
        case "allOf":
            return {"allOf": [inner()]}
        case "reference" if names:
            return {"$ref": rng.choice(names)}
        case "map":
            return {"type": "object", "additionalProperties": inner()}
    return _object(rng, depth + 1, names)


def _object(rng: Random, depth: int, names: list[str]) -> Json:
    keys = rng.sample(KEYS[: rng.choice((5, len(KEYS)))], rng.choice((1, 1, 1, 2, 3, 0)))
    schema = {"type": "object", "properties": {key: _value(rng, depth, names) for key in keys}}
    required = [key for key in keys if rng.random() < 0.85]
    return schema | {"required": required, "additionalProperties": rng.random() < 0.2}


def schema(rng: Random) -> Json:
    """Its root is an object. A definition that refers to itself always has a way out."""
    if rng.random() < 0.7:
        return _object(rng, 0, [])
    place = rng.choice(("$defs", "definitions"))
    reference = f"#/{place}/Node"
    node = {"anyOf": [{"type": "null"}, _object(rng, 1, [reference])]}
    root = _object(rng, 0, [reference] * 3)
    root["properties"]["node"] = {"$ref": reference}
    return root | {place: {"Node": node if rng.random() < 0.5 else _value(rng, 1, [])}}
