"""Each API's replies are read rightly, models' mistakes are forgiven, and nothing sent can be refused."""

import base64
import io
import json
import random
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import mcpledger
from mcpledger.toolbox import images
from mcpledger.toolbox.arguments import as_object, repair
from mcpledger.toolbox.formats import FORMATS
from mcpledger.toolbox.schemas import Unacceptable, adapt
from tests.agent.model_apis import GenerateContent, Messages, check_openai
from tests.agent.scripted import Scripted, hosted, image, text, tool, uses

NAME = "mcp__s__t"
CHAT = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": NAME, "arguments": "{}"}}]}
ITEM = {"type": "function_call", "call_id": "c", "name": NAME, "arguments": "{}"}
CONTENT = {"role": "model", "parts": [{"functionCall": {"name": NAME}}]}
REPLIES = {
    "anthropic": [uses((NAME, {})), uses((NAME, {}))["content"]],
    "openai": [CHAT, {"choices": [{"message": CHAT}]}],
    "openai-responses": [{"output": [ITEM]}, [{"type": "reasoning"}, ITEM], ITEM],
    "gemini": [{"candidates": [{"content": CONTENT}]}, {"content": CONTENT}, CONTENT, CONTENT["parts"]],
}


def mirror(**more):
    """Its tool returns its arguments as the whole result."""
    return Scripted(tool("t", **more), t=lambda call: call["arguments"])


@pytest.mark.parametrize("format", FORMATS)
def test_another_apis_message_raises(format):
    """It must not pass for a reply without calls, which ends a loop."""
    for owner, replies in REPLIES.items():
        for reply in replies:
            if owner == format:
                assert [use.name for use in FORMATS[format].uses(reply)] == [NAME]
                continue
            with pytest.raises(TypeError, match=re.escape(f'To fix: use toolbox("{owner}")')):
                FORMATS[format].uses(reply)
    langchain = {"content": "", "tool_calls": [{"id": "c", "name": NAME, "args": {}}]}
    bedrock = {"role": "assistant", "content": [{"toolUse": {"name": NAME}}]}
    chunk = {"choices": [{"delta": CHAT}]}
    for reply in (
        None,
        "Hello",
        {},
        langchain,
        bedrock,
        {"output": {"message": bedrock}},
        chunk,
        {"steps": [ITEM]},
    ):
        with pytest.raises(TypeError, match="is not a message of"):
            FORMATS[format].uses(reply)


@pytest.mark.parametrize(
    ("format", "reply"),
    [
        ("anthropic", {"role": "assistant", "content": [], "stop_reason": "end_turn"}),
        ("anthropic", {"role": "assistant", "content": "Done."}),
        ("openai", {"role": "assistant", "content": None, "refusal": "No."}),
        ("openai-responses", {"output": []}),
        ("openai-responses", [{"type": "message", "content": [{"type": "output_text", "text": "Done."}]}]),
        ("gemini", {"promptFeedback": {"blockReason": "SAFETY"}}),
        ("gemini", {"candidates": [{"finishReason": "STOP"}]}),
        ("gemini", {"role": "model"}),
    ],
)
def test_a_reply_without_calls_ends_the_turn(format, reply):
    assert FORMATS[format].uses(reply) == []


@pytest.mark.parametrize(
    ("format", "reply"),
    [
        ("anthropic", uses((NAME, {}), (NAME, {})) | {"stop_reason": "refusal"}),
        ("openai-responses", {"status": "incomplete", "output": [ITEM, ITEM]}),
        ("openai-responses", [ITEM | {"status": "completed"}, ITEM | {"status": "incomplete"}]),
        (
            "gemini",
            {"candidates": [{"finishReason": "MAX_TOKENS", "content": {"parts": CONTENT["parts"] * 2}}]},
        ),
    ],
)
def test_a_call_that_was_cut_off_is_recognised(format, reply):
    assert [use.is_cut for use in FORMATS[format].uses(reply)] == [False, True]


async def test_errors_in_the_newer_formats():
    """Gemini drops a malformed call from its reply, which is no end of the turn either."""
    failure = text("No.") | {"isError": True}
    async with hosted(mirror()) as host:
        answers = await host.toolbox("openai-responses").respond([ITEM | {"arguments": json.dumps(failure)}])
        assert answers == [{"type": "function_call_output", "call_id": "c", "output": "Error: No."}]
        box = host.toolbox("gemini")
        answers = await box.respond([{"function_call": {"name": NAME, "args": failure}}])
        assert answers == [
            {"role": "user", "parts": [{"function_response": {"name": NAME, "response": {"error": "No."}}}]}
        ]
        (answer,) = await box.respond({"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]})
        assert "was not run" in answer["parts"][0]["text"]


# What models get wrong.

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
POINT = {"type": "object", "properties": {"x": INTEGER}}


@pytest.mark.parametrize(
    ("schema", "written", "sent"),
    [
        (INTEGER, "3", 3),
        (INTEGER, 3.0, 3),
        ({"type": "number"}, "-1.5", -1.5),
        ({"type": "boolean"}, "False", False),
        (STRING, 12345, "12345"),
        ({"enum": [1, 2]}, "2", 2),
        ({"type": "array", "items": POINT}, '[{"x": "1"}, "{\\"x\\": 2}"]', [{"x": 1}, {"x": 2}]),
        ({"anyOf": [{"$ref": "#/$defs/point"}, {"type": "null"}]}, '{"x": null}', {}),
        ({"type": ["integer", "null"]}, "null", None),
        # What the schema allows, or what has no one meaning, is left for the server to judge.
        *(
            (schema, value, value)
            for schema, value in [
                (STRING, "[1]"),
                (STRING, True),
                (STRING, 1.5),
                (STRING, 3.0),
                ({}, "[1]"),
                ({"anyOf": [POINT, STRING]}, "{}"),
                ({"anyOf": [POINT, {}]}, "{}"),
                ({"$ref": "#/properties/v"}, "1"),
                (INTEGER, "007"),
                (INTEGER, "1.5"),
                (INTEGER, "true"),
                (INTEGER | {"nullable": True}, None),
                ({"type": "number"}, "NaN"),
                ({"type": "array"}, "a,b"),
                (POINT, '{"x": 1, "x": 2}'),
            ]
        ),
    ],
)
def test_a_value_is_repaired_only_where_its_schema_rules_it_out(schema, written, sent):
    root = adapt({"properties": {"v": schema}, "$defs": {"point": POINT}}).schema
    assert json.dumps(repair({"v": written}, root)) == json.dumps({"v": sent})


@pytest.mark.parametrize(
    "written", ['{"a": "x\ny"}', '```json\n{"a": "x\\ny"}\n```', json.dumps(json.dumps({"a": "x\ny"}))]
)
def test_arguments_are_read_through_line_breaks_fences_and_double_encoding(written):
    assert as_object(written) == {"a": "x\ny"}


@pytest.mark.parametrize(
    ("schema", "written", "sent"),
    [
        ({"anyOf": [{"properties": {"v": STRING}}, {"required": ["w"]}]}, {"v": 1, "w": 1}, {"v": 1, "w": 1}),
        ({"anyOf": [{"properties": {"v": STRING}}, {"required": ["w"]}]}, {"v": 1}, {"v": "1"}),
        ({"anyOf": [{"properties": {"v": STRING}}, {}]}, {"v": None}, {"v": None}),
        ({"properties": {"$top": INTEGER}, "additionalProperties": STRING}, {"$top": 1}, {"$top": 1}),
    ],
)
async def test_arguments_that_the_servers_own_schema_allows_are_not_repaired(schema, written, sent):
    async with hosted(server := Scripted(tool("t", inputSchema=schema))) as host:
        await host.toolbox().call(NAME, written)
    assert [call["arguments"] for call in server.params_of("tools/call")] == [sent]


async def test_people_and_rules_judge_the_repaired_call():
    """It is what the server gets. A namespace before the name is forgiven too."""
    server, requests = Scripted(tool("t", "", {"force": {"type": "boolean"}, "note": STRING})), []
    async with hosted(server, allow=[], ask=lambda request: not requests.append(request.arguments)) as host:
        await host.toolbox().call(f"functions.{NAME}", {"force": "true", "note": None})
    assert requests == [call["arguments"] for call in server.params_of("tools/call")] == [{"force": True}]


# What an API would refuse.


@pytest.mark.parametrize(
    "pattern", [r"^\p{L}+$", "^(?!x)", "(?<=a)b", r"(a)\1", "(?<n>a)", "[[:alpha:]]", "a++", "(", "[^]"]
)
def test_a_pattern_that_an_api_may_refuse_moves_to_the_description(pattern):
    written = {"v": {"pattern": pattern}, "w": {"not": {"pattern": pattern}}}
    written["x"] = {"patternProperties": {pattern: STRING}, "additionalProperties": False}
    assert adapt({"properties": written}).schema["properties"] == {
        "v": {"description": f"Must match the pattern {pattern}"},
        "w": {"description": f"Must not match {pattern}"},
        "x": {"description": f"Further names match {pattern}"},
    }


@pytest.mark.parametrize("pattern", [r"^\d{4}-\d{2}$", r"^(?:a|b)[^\s/\]-]*?\.\u00e9$", r"\(?=", "é+"])
def test_a_plain_pattern_stays(pattern):
    assert adapt({"properties": {"v": {"pattern": pattern}}}).schema["properties"]["v"] == {
        "pattern": pattern
    }


async def test_gemini_gets_the_size_of_an_array_in_words():
    async with hosted(Scripted(tool("t", "", {"ids": {"type": "array", "maxItems": 1_000}}))) as host:
        tools = host.toolbox("gemini", search=False).definitions()
        assert '"maxItems": 1000' in json.dumps(host.toolbox("openai", search=False).definitions())
    GenerateContent().check({"tools": tools, "contents": []})
    assert "At most 1000 items." in json.dumps(tools)


@pytest.mark.parametrize("typed", ["/mcp__s__greet", "Read \udcff and @s:a://\udcff"])
async def test_what_a_user_types_makes_a_valid_request(typed):
    """Even a prompt that has only an assistant's turn, or a terminal's byte that is not UTF-8."""
    prompt = {"messages": [{"role": "assistant", "content": text("Hello.")["content"][0]}]}
    async with hosted(Scripted(lists={"prompts": [{"name": "greet"}]}, get=lambda _: prompt)) as host:
        Messages().reply({"messages": await host.toolbox().expand(typed)})
        GenerateContent().reply({"tools": [], "contents": await host.toolbox("gemini").expand(typed)})
        with pytest.raises(mcpledger.ConfigError, match="blank"):
            await host.toolbox().expand(" \n")


def test_gemini_keeps_recursion_that_can_end():
    tree = {
        "type": "object",
        "properties": {"up": {"$ref": "#"}, "down": {"type": "array", "items": {"$ref": "#"}}},
    }
    tree["required"] = ["down"]
    assert adapt(tree, is_for_gemini=True).schema == tree
    cut = adapt(tree | {"required": ["up"]}, is_for_gemini=True).schema
    assert cut["properties"] == tree["properties"] | {"up": {}}


SCHEMAS = st.recursive(
    st.sampled_from([{"$ref": f"#{to}"} for to in ("", "/$defs/a", "/$defs/b")] + [{"pattern": "(?=a)"}]),
    lambda inner: st.one_of(
        st.builds(lambda a, b: {"properties": {"a": a, "b": b}, "required": ["a"]}, inner, inner),
        st.builds(
            lambda a, count: {"type": "array", "items": a, "minItems": count}, inner, st.integers(0, 1)
        ),
        st.builds(lambda a, b: {"anyOf": [a, b]}, inner, inner),
        st.builds(lambda a: {"additionalProperties": a}, inner),
    ),
    max_leaves=4,
)


@settings(max_examples=40)
@given(SCHEMAS, SCHEMAS, SCHEMAS)
def test_no_recursive_schema_is_refused(top, a, b):
    schema = {"properties": {"v": top}, "required": ["v"], "$defs": {"a": a, "b": b}}
    check_openai([{"name": "t", "parameters": adapt(schema).schema}], [])
    definition = FORMATS["gemini"].definition("t", "", adapt(schema, 32, True).schema)
    GenerateContent().check({"tools": [{"function_declarations": [definition]}], "contents": []})


async def test_what_only_gemini_refuses_is_withheld_from_it_alone():
    deep = STRING
    for _ in range(33):
        deep = {"type": "array", "items": deep}
    async with hosted(Scripted(tool("t", "", {"v": deep})), functions={"2fa": lambda: ""}) as host:
        assert host.toolbox("gemini").withheld().keys() == {NAME, "2fa"}
        assert host.toolbox("openai-responses").withheld() == {}
    with pytest.raises(Unacceptable):
        adapt(deep, 32)


def opened(block):
    return Image.open(io.BytesIO(base64.b64decode(block["data"])))


async def test_an_image_is_scaled_converted_or_saved():
    """The model is told the scale, since it may go on to click at a position, and where the original is."""
    tall, whole = image((90, 9_000)), base64.b64decode(image((64, 64))["data"])
    truncated = image() | {"data": base64.b64encode(whole[:-30]).decode()}
    async with hosted(mirror()) as host:
        box = host.toolbox()
        scaled, note = (await box.call(NAME, {"content": [tall]})).content
        assert opened(scaled).size == (20, 2_000) and "scaled from 90x9000 to 20x2000" in note["text"]
        assert Image.open(Path(re.search(r"saved to (\S+)\]", note["text"])[1])).size == (90, 9_000)
        for kind, expected in (("GIF", "PNG"), ("BMP", "PNG"), ("WEBP", "WEBP"), ("JPEG", "JPEG")):
            (block,) = (await box.call(NAME, {"content": [image(kind=kind)]})).content
            assert (opened(block).format, block["mimeType"]) == (expected, f"image/{expected.lower()}")
        for result in ({"content": [truncated]}, {"content": [image()], "isError": True}):
            (block,) = (await box.call(NAME, result)).content
            assert "saved to" in block["text"]


def test_a_png_with_damaged_metadata_is_shown_without_it():
    """The reference server's own image has such a chunk."""
    whole = base64.b64decode(image()["data"])
    assert images.prepare(whole[:33] + b"\0\0\0\1iCCPx\0\0\0\0" + whole[33:]).data == whole


def test_an_image_of_too_many_bytes_is_compressed_and_one_of_too_many_pixels_is_not_decoded(monkeypatch):
    Image.frombytes("RGB", (300, 300), random.Random(1).randbytes(270_000)).save(noise := io.BytesIO(), "PNG")
    monkeypatch.setattr(images, "_BYTES_MAX", 200_000)
    compressed = images.prepare(noise.getvalue())
    assert compressed.mime_type == "image/jpeg" and len(compressed.data) <= 200_000
    monkeypatch.setattr(images, "_DECODED_PIXELS_MAX", 300 * 299)
    assert images.prepare(noise.getvalue()) is None


@pytest.mark.parametrize("chars_max", [10**7, 1_000])
async def test_a_conversation_takes_no_more_images_than_a_request_holds(monkeypatch, chars_max):
    """By number or by size, and whichever worker continues it. The rest are saved."""
    monkeypatch.setattr(type(FORMATS["anthropic"]), "image_chars_max", chars_max)
    block, messages = image(), []
    async with hosted(mirror()) as host:
        box = host.toolbox()
        for _ in range(7):
            reply = uses((NAME, {"content": [block] * 15}))
            answers = await box.respond(reply)
            messages += [uses((NAME, {})), *answers]
            box = host.toolbox(state=box.state())
    Messages().check({"messages": messages})
    assert json.dumps(messages).count(block["data"]) == min(90, chars_max // len(block["data"]))
    assert "no room for more images" in json.dumps(answers)
