"""Structured output: any JSON, JSON that fits a schema, and schemas that are hard to compile."""

from functools import partial

from msgspec.structs import replace

from repro.core.reply import Reply
from repro.core.request import Json, Request
from repro.workloads.features.feature import Feature, Group, Risk, Ways, in_chats
from repro.workloads.features.json_prefix import misfit
from repro.workloads.features.trial import (
    REFUSED,
    WORKS,
    Trial,
    accepts_each,
    may_stop_early,
    repeats_its_input,
)
from repro.workloads.kit import probes
from repro.workloads.kit.probes import answer_of

TOKENS = 24
AWKWARD = "awkward schemas"
IMPOSSIBLE = "impossible_schema"  # No reply is held to a schema of this name.


def _object(**properties: Json) -> Json:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


NODE = {"$ref": "#/$defs/node"}
SCHEMAS = (
    _object(ok={"type": "boolean"}, service={"enum": ["billing", "search"]}),
    _object(n={"type": "integer", "minimum": 3, "maximum": 7}, unit={"const": "größe 😀"}),
    _object(ids={"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "maxItems": 3}),
    _object(a={"anyOf": [{"type": "null"}, _object(b={"type": "boolean"})]}, c={"type": "string"}),
    _object(id={"type": "string", "pattern": "^[A-C]{2}-[0-9]$"}),
    _object(root=NODE) | {"$defs": {"node": _object(next={"anyOf": [{"type": "null"}, NODE]})}},
)
# These are valid, but beyond some grammar compilers.
AWKWARD_SCHEMAS = (
    _object(a={"type": "string", "format": "uuid"}, b={"type": "string", "maxLength": 3}),
    _object(
        a={"type": "array", "items": {"type": "number", "multipleOf": 0.5}, "uniqueItems": True}
    ),
)
# A pattern has escapes that a grammar's own syntax lacks.
ESCAPING_SCHEMAS = (_object(a={"type": "string", "pattern": r"^\d\-\w\!$"}),)
# No grammar expresses the first, and the others are ordinary mistakes.
IMPOSSIBLE_SCHEMAS = (
    _object(a={"type": "string", "pattern": "^(?=a)[a-c]{2}$"}),
    _object(a={"type": "string", "pattern": "^(a$"}),
    _object(a={"$ref": "#/$defs/missing"}),
    _object(a={"type": "text"}),
    _object(a={"enum": []}),
)
COMPILER_REFUSAL = "schema|grammar|regex|pattern"


def format_in(body: Json) -> Json:
    text = body.get("text")
    shape = body.get("response_format") or (text.get("format") if isinstance(text, dict) else None)
    return shape if isinstance(shape, dict) and not body.get("tools") else {}


def misfit_of(body: Json, reply: Reply, schema: object) -> str | None:
    if body.get("min_tokens") or body.get("ignore_eos"):
        return None  # What follows the end of the JSON is not agreed.
    if repeats_its_input(body):
        return None
    verdict = None
    for choice in (each for each in reply.choices if not each.declined):
        if (answer := answer_of(choice)) and choice.finish_reason in ("stop", "length", None):
            cut = choice.finish_reason != "stop" or may_stop_early(body)
            if wrong := misfit(answer, schema, cut):
                return f"A reply is not the JSON that was asked for, as {wrong}: {answer!r:.100}"
            verdict = ""
    return verdict


def is_json(body: Json, reply: Reply) -> str | None:
    return misfit_of(body, reply, {}) if format_in(body).get("type") == "json_object" else None


def fits_its_schema(body: Json, reply: Reply) -> str | None:
    shape = format_in(body)
    described = shape.get("json_schema") or shape
    if shape.get("type") != "json_schema" or not isinstance(described, dict):
        return None
    # Without `strict`, the API only promises a best effort.
    judged = described.get("name") != IMPOSSIBLE and described.get("strict")
    return misfit_of(body, reply, described.get("schema")) if judged else None


def try_impossible(plain: Json, used: list[Json]) -> Trial:
    """No reply could fit such a schema. The server only has to answer, and to go on serving."""
    status, grounds = yield from accepts_each(plain, used)
    yield plain
    return WORKS, f"each gets an answer such as {grounds}" if status == REFUSED else grounds


def in_format(request: Request, shape: Json) -> Request:
    # OpenAI refuses JSON mode unless a message mentions JSON.
    asked = probes.with_text(request, f"{probes.text_of(request)} Answer in JSON.")
    longer = replace(asked, max_tokens=request.max_tokens + TOKENS * (request.max_tokens > 5))
    return probes.with_params(longer, {"response_format": shape})


def _with_forced_length(request: Request) -> Request:
    shape = {"type": "json_schema", "json_schema": {"name": "reply", "schema": SCHEMAS[2]}}
    asked = in_format(request, shape)
    return probes.with_params(asked, {"min_tokens": asked.max_tokens})


def _with_schemas(schemas: tuple[Json, ...], name: str = "reply") -> Ways:
    shapes = (
        {"type": "json_schema", "json_schema": {"name": name, "strict": True, "schema": schema}}
        for schema in schemas
    )
    return in_chats(*(partial(in_format, shape=shape) for shape in shapes))


_structured = partial(
    Feature, group=Group.STRUCTURED_OUTPUT, owns=("grammar", "tools"), steers=True
)
FEATURES = (
    _structured(
        "JSON mode", ways=in_chats(partial(in_format, shape={"type": "json_object"})), rule=is_json
    ),
    _structured("JSON schema", ways=_with_schemas(SCHEMAS), rule=fits_its_schema),
    _structured(
        AWKWARD,
        ways=_with_schemas(AWKWARD_SCHEMAS),
        rule=fits_its_schema,
        needs="JSON schema",
        risk=Risk.STRESS,
        refusal=COMPILER_REFUSAL,
    ),
    _structured(
        "escapes in a schema",
        ways=_with_schemas(ESCAPING_SCHEMAS),
        rule=fits_its_schema,
        needs="JSON schema",
        risk=Risk.STRESS,
        lethal=True,
        combines=False,
        refusal=COMPILER_REFUSAL,
    ),
    _structured(
        "JSON with min_tokens",
        ways=in_chats(_with_forced_length),
        needs="JSON schema",
        risk=Risk.STRESS,
        lethal=True,
        combines=False,
    ),
    _structured(
        "impossible schemas",
        ways=_with_schemas(IMPOSSIBLE_SCHEMAS, IMPOSSIBLE),
        trial=try_impossible,
        needs="JSON schema",
        risk=Risk.STRESS,
        lethal=True,
        combines=False,
        refusal=COMPILER_REFUSAL,
    ),
)
