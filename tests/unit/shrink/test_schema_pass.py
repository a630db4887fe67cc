"""A schema is cut down to the part that its fault needs."""

from types import SimpleNamespace

from repro.core.request import CHAT
from repro.core.trace import Operation, Trace
from repro.shrink.schema_pass import smaller_schemas
from tests.unit.shrink.test_traffic_passes import Problem

SCHEMA = {
    "type": "object",
    "properties": {
        "format": {"type": "array", "items": {"enum": [1, 2]}, "minItems": 1},
        "b": {"$ref": "#/$defs/Node", "description": "A node."},
    },
    "required": ["format", "b"],
    "$defs": {"Node": {"type": "string", "pattern": "^a$", "maxLength": 3}},
}


def shrunk(*needed):
    body = {"messages": [], "response_format": {"json_schema": {"schema": SCHEMA}}}
    trace = Trace(operations=[Operation(id=1, endpoint=CHAT, body=body)])
    problem = Problem(trace, lambda each: all(word in str(each.bodies) for word in needed))
    problem.looping = False
    problem.goal = SimpleNamespace(reproduction=SimpleNamespace(keeps_text=False))
    smaller_schemas(problem)
    return problem.trace.bodies[0]["response_format"]["json_schema"]["schema"]


def test_a_dropped_property_is_no_longer_required():
    assert shrunk("minItems") == {
        "type": "object",
        "properties": {"format": {"type": "array", "minItems": 1}},
        "required": ["format"],
    }


def test_a_reference_keeps_its_definition():
    assert shrunk("$ref")["$defs"] == {"Node": {"type": "string"}}
