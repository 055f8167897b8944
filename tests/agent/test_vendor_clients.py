"""Whole conversations through each vendor's own client, against a stand-in for its API."""

import base64
import io
import json
from contextlib import asynccontextmanager

import pytest
import trio
from PIL import Image

from tests.agent import model_apis
from tests.agent.scripted import Scripted, hosted, image, text, tool

pytestmark = pytest.mark.slow


# Each of these makes a function that sends one request, and returns the reply and what to append of it.


def anthropic_client(url):
    import anthropic

    client = anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0)

    def send(system, tools, messages):
        reply = client.messages.create(
            model="m", max_tokens=99, system=system, tools=tools, messages=messages
        )
        return reply, [{"role": "assistant", "content": reply.content}]

    return send


def chat_client(url):
    import openai

    client = openai.OpenAI(base_url=url, api_key="unused", max_retries=0)

    def send(system, tools, messages):
        messages = [{"role": "system", "content": system}, *messages]
        reply = client.chat.completions.create(model="m", tools=tools, messages=messages)
        return reply, [reply.choices[0].message]

    return send


def responses_client(url):
    import openai

    client = openai.OpenAI(base_url=url, api_key="unused", max_retries=0)

    def send(system, tools, messages):
        reply = client.responses.create(model="m", instructions=system, tools=tools, input=messages)
        return reply, reply.output

    return send


def gemini_client(url):
    from google import genai

    client = genai.Client(api_key="unused", vertexai=False, http_options={"base_url": url})

    def send(system, tools, messages):
        config = {"system_instruction": system, "tools": tools}
        reply = client.models.generate_content(model="m", contents=messages, config=config)
        return reply, [reply.candidates[0].content]

    return send


def held_back(server):
    """Returns the event that lets the server connect."""
    connect, may_connect = server.entry["connect"], trio.Event()

    @asynccontextmanager
    async def connect_late():
        await may_connect.wait()
        async with connect() as connection:
            yield connection

    server.entry["connect"] = connect_late
    return may_connect


def pictures_in(request):
    found = [
        member.rpartition(",")[2].replace("-", "+").replace("_", "/")
        for holder in model_apis.objects_in(request)
        for key, member in holder.items()
        if key in ("data", "url", "image_url") and isinstance(member, str)
    ]
    return [Image.open(io.BytesIO(base64.b64decode(data))) for data in found]


@pytest.mark.parametrize(
    ("format", "make_api", "make_client"),
    [
        ("anthropic", model_apis.Messages, anthropic_client),
        ("openai", model_apis.ChatCompletions, chat_client),
        ("openai-responses", model_apis.Responses, responses_client),
        ("gemini", model_apis.GenerateContent, gemini_client),
    ],
)
async def test_a_conversation_of_several_turns(format, make_api, make_client):
    """With searches, parallel calls, awkward schemas and images, an error, a late server and restores."""
    email = {"type": "string", "pattern": r"^(?!\.)\p{L}+@"}
    tree = {"type": "object", "properties": {"left": {"$ref": "#"}, "to": email}, "required": ["left"]}
    animation = image(kind="GIF", save_all=True, append_images=[Image.new("RGB", (4, 4), "red")])
    prompt = [
        {"role": role, "content": text(f"From the {role}.")["content"][0]} for role in ("assistant", "user")
    ]
    server = Scripted(
        tool("screenshot", "Photograph the page.", annotations={"readOnlyHint": True}),
        tool("click", "Click on the page.", inputSchema=tree),
        lists={"prompts": [{"name": "start"}]},
        get=lambda _: {"messages": [prompt[1], *prompt]},
        screenshot=lambda _: {"content": [image((9_000, 90)), animation]},
        click=lambda _: {"content": [*text("No such button.")["content"], image()], "isError": True},
    )
    late = Scripted(
        tool("forecast", "Tell the weather.", {"days": {"type": "array"}}), instructions="I am late."
    )
    may_connect = held_back(late)
    api = make_api(
        [("ToolSearch", {"query": "page"})],
        [("mcp__s__screenshot", {}), ("mcp__s__click", {"left": {}})],
        [("ToolSearch", {"query": "select:forecast,absent"})],
        [("mcp__late__forecast", {"days": "[1, 2]"})],
    )
    with model_apis.served(api) as url:
        send = make_client(url)
        async with hosted(server, others={"late": late}, ready=False) as host:
            box = host.toolbox(format)
            messages = await box.expand("/mcp__s__start")
            for _ in range(5):
                request = box.instructions(), box.definitions(), messages
                reply, appended = await trio.to_thread.run_sync(send, *request)
                may_connect.set()
                await host.wait_ready()
                answers = await box.respond(reply)
                messages += [*appended, *answers]
                box = host.toolbox(state=json.loads(json.dumps(box.state())))
    assert answers == [] and len(api.requests) == 5
    assert "Not available (pending)" in json.dumps(api.requests[0])
    last = json.dumps(api.requests[-1])
    for expected in (
        "I am late.",
        "No such button.",
        "no tool named absent",
        "forecast ran",
        "9000x90 to 2000x20",
    ):
        assert last.count(expected) == 1, expected
    assert [picture.size for picture in pictures_in(api.requests[-1])] == [(2_000, 20), (4, 4), (4, 4)]
    assert [call["arguments"] for call in late.params_of("tools/call")] == [{"days": [1, 2]}]


def test_anthropics_stand_in_refuses_a_changed_prefix():
    import anthropic

    tools = [{"name": name, "input_schema": {"type": "object"}} for name in "ab"]
    question = {"role": "user", "content": "Hello."}
    with model_apis.served(model_apis.Messages()) as url:
        send = anthropic_client(url)
        messages = [question, *send("Be brief.", tools[:1], [question])[1], question]
        send("Be brief.", [tools[0], tools[1] | {"defer_loading": True}], messages)
        for changed in (
            ("Be kind.", tools[:1], messages),
            ("Be brief.", tools, messages),
            ("Be brief.", tools[:1], [question | {"content": "Hi."}, *messages[1:]]),
        ):
            with pytest.raises(anthropic.BadRequestError, match="bound to a different conversation"):
                send(*changed)
