"""A schema check never refuses a valid value, finds real mismatches, and cannot hold the event loop."""

import itertools
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from mcpledger.actors.codec.decoder import decode_exactly
from mcpledger.tools.validation import Checker

DIGITS, LETTERS, LOOKAHEAD = {"pattern": "^[0-9]+$"}, {"pattern": "^[a-z]+$"}, {"pattern": "^(?!a)"}


@pytest.fixture
def steps(monkeypatch):
    """Make the budget 20,000 readings of the clock, so that no test depends on the machine's speed."""
    readings = itertools.count()
    monkeypatch.setattr(time, "thread_time", lambda: next(readings) * 0.25 / 20_000)
    return readings


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"oneOf": [DIGITS, LETTERS]}, "12", "1a"),
        ({"not": DIGITS}, "a", "1"),
        ({"if": DIGITS, "then": {"maxLength": 2}}, "abc", "123"),
        ({"contains": DIGITS, "maxContains": 1}, ["1", "a"], ["1", "2"]),
        ({"not": {"uniqueItems": True}}, [1, 1.0], [1, True]),
        ({"patternProperties": {"^x-": DIGITS}, "additionalProperties": False}, {"x-a": "1"}, {"y": "1"}),
        ({"not": {"patternProperties": {"^x-": DIGITS}}}, {"x-a": "a"}, {"x-a": "1"}),
        ({"multipleOf": 0.01}, 19.99, 19.995),
        ({"enum": [1, [0], {"a": None}]}, 1.0, [False]),
        ({"type": "string", "not": LOOKAHEAD}, "a", 1),
        ({"pattern": r"^\w+$", "maxLength": 3}, "é", "a b"),
        ({"properties": [], "required": ["a"]}, {"a": 1}, {}),
        ({"exclusiveMinimum": 0}, decode_exactly(b"1e-400"), 0),
        ({"type": "integer"}, decode_exactly(b"1e400"), decode_exactly(b"1.50000000000000000001")),
        ({"type": "string", "pattern": "^a"}, "a\ud83d", "b"),
    ],
)
def test_a_valid_value_passes_and_an_invalid_one_does_not(schema, valid, invalid):
    assert Checker(schema).mismatches(valid) == []
    assert Checker(schema).mismatches(invalid) != []


LEAVES = [DIGITS, LETTERS, LOOKAHEAD, {"uniqueItems": True}, {"enum": ["a", 1, [1]]}, {"type": "string"}]
LEAVES.append({"unevaluatedProperties": False})
SCHEMAS = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: (
        st.dictionaries(st.sampled_from(["not", "if", "then", "else", "items", "contains"]), inner)
        | st.dictionaries(st.sampled_from(["oneOf", "anyOf", "allOf"]), st.lists(inner, min_size=1))
    ),
    max_leaves=5,
)


@settings(max_examples=60)
@given(SCHEMAS)
def test_verdicts_agree_with_the_unguarded_validator(schema):
    """Where a keyword is skipped, the only difference is that a mismatch may be missed."""
    can_skip = "?!" in str(schema) or "unevaluated" in str(schema)
    for value in ("a", "b", "1", 1, [1], ["a", "a"], ["1", "b"], {"a": 1}):
        is_valid, found = Draft202012Validator(schema).is_valid(value), Checker(schema).mismatches(value)
        assert is_valid == (not found) or (can_skip and not found)


def test_a_long_list_of_choices_is_read_once(steps):
    """Comparing each of 15,000 items with each choice blocked every server for 13 s."""
    comparisons = itertools.count()

    class Choice(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            assert next(comparisons) < 100_000
            return str.__eq__(self, other)

    names = [f"name {number}" for number in range(15_000)]
    found = Checker({"items": {"enum": list(map(Choice, names))}}).mismatches([*names, "other"])
    assert [mismatch.path for mismatch in found] == [(15_000,)]


def test_a_schema_that_doubles_at_each_level_stops_at_the_budget(steps):
    value = []
    for _ in range(60):
        value = [value]
    assert Checker({"allOf": [{"items": {"$ref": "#"}}] * 2}).mismatches(value) == []
    assert 20_000 < next(steps) < 21_000
