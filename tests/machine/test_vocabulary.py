"""Names, redaction and the codec."""

import re

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcpledger.events import inputs, records
from mcpledger.events.names import renamed_tools, server_prefixes
from mcpledger.events.redaction import Digester, Redactor

names = st.lists(
    st.text("ab_.- é", min_size=1, max_size=6) | st.text("ab", min_size=45, max_size=70), unique=True
)


def full_names(servers, tools):
    return {
        (server, tool): renamed_tools(prefix, tools).get(tool, prefix + tool)
        for server, prefix in server_prefixes(servers).items()
        for tool in tools
    }


@given(names, names)
def test_full_names_are_legal_distinct_and_free_of_order(servers, tools):
    made = full_names(servers, tools)
    assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) for name in made.values())
    assert len(set(made.values())) == len(made)
    assert made == full_names(servers[::-1], tools[::-1])


SECRETS = ["aabaabaab", "aabaabaab-longer", 'p@ss "word"/1']


@given(st.lists(st.sampled_from([*SECRETS, "aab", "a", " ", "-long"])), st.integers(1, 12))
def test_a_stream_is_redacted_the_same_however_it_is_cut(parts, size):
    redactor, text = Redactor(Digester(b"key")), "".join(parts)
    redactor.learn(SECRETS)
    streamed = rest = ""
    for start in range(0, len(text), size):
        clean, rest = redactor.split(rest + text[start : start + size])
        streamed += clean
    assert streamed + redactor.redact(rest) == redactor.redact(text)
    assert redactor.restore(redactor.redact(text)) == text


@pytest.mark.parametrize(
    "echo",
    [
        'p@ss \\"word\\"/1',
        "p%40ss%20%22word%22%2F1",
        "tok-12345678",
        "second-line",
        r"p@ss \"word\"\/1",
        "cookie-value",
        r"p@ss \\\"word\\\"/1",
    ],
)
def test_a_secret_is_found_in_the_forms_in_which_servers_echo_it(echo):
    redactor = Redactor(Digester(b"key"))
    redactor.learn([*SECRETS, "Bearer tok-12345678", "sid=cookie-value; a=1", "first-line\nsecond-line"])
    assert re.fullmatch(r"got \[secret:\w+\]", redactor.redact(f"got {echo}"))


def test_a_record_from_a_later_release_keeps_what_is_known_of_it():
    later = {"type": "teleported", "to": "mars"}
    stored = {
        "time": 1,
        "mono": 2,
        "server": "s",
        "input": later,
        "events": [later, {"type": "idle", "new": 1}],
    }
    record = records.decode_record(msgspec.json.encode(stored))
    assert record.input == inputs.Observed()
    assert [records.event_fields(event) for event in record.events] == [later, {"type": "idle", "reason": ""}]


def test_no_event_has_a_field_that_its_place_in_the_log_would_hide():
    reserved = {"seq", "index", "time", "run", "server", "type", "data", "summary"}
    assert {
        tag for tag, kind in records.EVENT_TYPES.items() if reserved & set(kind.__struct_fields__)
    } == set()
