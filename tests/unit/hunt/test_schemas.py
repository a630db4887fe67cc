"""A made-up schema must be valid, or a server's failure on it would be a false alarm."""

from random import Random

from jsonschema import Draft202012Validator

from repro.hunt import schemas


def test_made_up_schemas_and_their_patterns_are_valid():
    made = [schemas.schema(Random(seed)) for seed in range(200)]
    for schema in made:
        Draft202012Validator.check_schema(schema)
    assert all(word in str(made) for word in ("pattern", "$ref", "prefixItems", "maximum"))
