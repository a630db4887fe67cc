"""The pass that cuts a format's or a tool's JSON schema down to the part that matters."""

from collections.abc import Iterator
from typing import Any

from repro.shrink.problem import SCHEMA_FIELDS, Problem, ddmin

Place = tuple[str | int, ...]  # The keys and indices that lead to a part of a body.
DEFINITIONS = ("$defs", "definitions")
CONSTRAINTS = (
    "pattern", "format", "enum", "const", "prefixItems", "anyOf", "allOf", "minItems", "maxItems",
    "minLength", "maxLength", "minimum", "maximum", "exclusiveMinimum", "uniqueItems", "multipleOf",
    "$ref",
)  # fmt: skip
SPARE_KEYWORDS = (*CONSTRAINTS, *DEFINITIONS, "description", "default", "items")


def _paths(value: object, path: Place) -> Iterator[Place]:
    """The paths of the parts of a schema that can be dropped and leave a valid one."""
    if isinstance(value, dict):
        for key, inner in value.items():
            named = path[-1] in ("properties", *DEFINITIONS)
            if path[-1] == "properties" or (not named and key in SPARE_KEYWORDS):
                yield (*path, key)
            yield from _paths(inner, (*path, key))
    elif isinstance(value, list):
        for at, inner in enumerate(value):
            yield from _paths(inner, (*path, at))


def _without(value: Any, path: Place, dropped: set[Place]) -> Any:
    if isinstance(value, list):
        return [_without(inner, (*path, at), dropped) for at, inner in enumerate(value)]
    if not isinstance(value, dict):
        return value
    kept = {
        k: _without(v, (*path, k), dropped) for k, v in value.items() if (*path, k) not in dropped
    }
    if isinstance(kept.get("required"), list):
        gone = {each[-1] for each in dropped if each[:-1] == (*path, "properties")}
        kept["required"] = [name for name in kept["required"] if name not in gone]
    return kept


def smaller_schemas(problem: Problem) -> None:
    """Drops the properties and keywords of a format's or a tool's schema."""
    trace = problem.trace
    if problem.goal.reproduction.keeps_text or problem.looping:
        return
    every = [
        p
        for body in trace.bodies
        for name in SCHEMA_FIELDS
        for p in _paths(body.get(name), (name,))
    ]
    paths = list(dict.fromkeys(every))

    def suffices(kept: list[Place]) -> bool:
        dropped = {*paths} - {*kept}
        smaller = trace.with_bodies(lambda body: _without(body, (), dropped))
        # A reference whose definition is gone would fail on a healthy server too.
        text = str(smaller.bodies)
        dangling = any(f"#/{name}/" in text and f"'{name}':" not in text for name in DEFINITIONS)
        return not dangling and problem.accepts(smaller)

    ddmin(paths, suffices)
