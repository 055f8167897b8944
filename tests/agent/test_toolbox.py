"""A model's calls: formats, failures, limits on output, and calls that take long."""

import base64
import os
import re
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import trio

import mcpledger
from tests.agent.scripted import Refusal, Scripted, hosted, image, names, text, tool, uses
from tests.support import events, until

PNG = image()["data"]


def mirror(**more):
    """Its tool returns its arguments as the whole result."""
    return Scripted(tool("t", **more), t=lambda call: call["arguments"])


def saved_path(result):
    return Path(re.search(r"saved to (\S+?)[:\]]", result.text)[1])


async def test_the_anthropic_format():
    """Blocks that the API would refuse are repaired: empty text, a mislabelled image, unknown members."""
    blocks = [
        {"type": "text", "text": " "},
        {"type": "text", "text": "hi", "annotations": {"priority": 1}},
        {"type": "image", "mimeType": "image/jpeg", "data": PNG},
        {"type": "resource_link", "uri": "a://b", "name": "B"},
    ]
    async with hosted(mirror(description="Mirror.")) as host:
        box = host.toolbox(search=False)
        schema = {"type": "object", "properties": {}}
        assert box.definitions()[-1] == {
            "name": "mcp__s__t",
            "description": "Mirror.",
            "input_schema": schema,
        }
        structured = text('{ "n": 1 }') | {"structuredContent": {"n": 1}}
        (answer,) = await box.respond(
            uses(*(("mcp__s__t", item) for item in ({"content": blocks}, {}, structured)))
        )
        assert [result["tool_use_id"] for result in answer["content"]] == ["use-0", "use-1", "use-2"]
        picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
        assert [result["content"] for result in answer["content"]] == [
            [*text("hi")["content"], picture, *text("[resource link a://b B]")["content"]],
            text("(no output)")["content"],
            text('{"n":1}')["content"],
        ]
        assert await box.respond(SimpleNamespace(content=[SimpleNamespace(type="text", text="Done.")])) == []


@pytest.mark.parametrize(
    ("texts", "structured", "is_error", "expected"),
    [
        (["Only the first page."], {"rows": [1]}, False, 'Only the first page.\n{"rows":[1]}'),
        (['{\n "n": 1\n}', "Stale."], {"n": 1}, False, 'Stale.\n{"n":1}'),
        (['{"n": 2}'], {"n": 1}, False, '{"n": 2}\n{"n":1}'),
        (["Refused."], {"retry_s": 5}, True, 'Refused.\n{"retry_s":5}'),
        (["a\nb"], {"result": "a\nb"}, False, "a\nb"),
        (["7"], {"result": 7}, False, '{"result":7}'),
        (["a", '{"b": 1}'], {"result": ["a", {"b": 1}]}, False, '{"result":["a",{"b":1}]}'),
        ([], {"n": 1}, False, '{"n":1}'),
    ],
)
async def test_text_is_dropped_only_if_it_repeats_the_structured_content(
    texts, structured, is_error, expected
):
    content = [{"type": "text", "text": line} for line in texts]
    async with hosted(mirror()) as host:
        result = {"content": content, "structuredContent": structured, "isError": is_error}
        assert (await host.toolbox().call("mcp__s__t", result)).text == expected


async def test_the_openai_format():
    """Arguments come as text, which may be broken, and images must travel in a user's message."""
    picture = f'{{"content": [{{"type": "image", "mimeType": "image/png", "data": "{PNG}"}}]}}'
    calls = [
        {"id": f"c{at}", "type": "function", "function": {"name": "mcp__s__t", "arguments": arguments}}
        for at, arguments in enumerate((picture, '{"cut', ""))
    ]
    async with hosted(mirror()) as host:
        box = host.toolbox("openai", search=False)
        assert box.definitions()[-1]["function"]["parameters"] == {"type": "object", "properties": {}}
        first, second, third, pictures = await box.respond({"choices": [{"message": {"tool_calls": calls}}]})
        assert first == {
            "role": "tool",
            "tool_call_id": "c0",
            "content": "[Its images are in the next user message.]",
        }
        assert second["content"].startswith("Error: The arguments must be one valid JSON object")
        assert third["content"] == "(no output)"
        assert pictures["content"][1] == {
            "type": "image_url",
            "image_url": {"url": f"data:image/png;base64,{PNG}"},
        }
        with pytest.raises(TypeError, match="openai"):
            await host.toolbox().respond({"content": None, "tool_calls": calls})


async def test_failures_are_results_that_say_what_to_do():
    """Nothing that a model or a server gets wrong raises."""

    def refuse(_call):
        raise Refusal({"code": -32602, "message": "no such table"})

    async def crash(_call):
        server.crash()
        await trio.sleep_forever()

    server = Scripted(tool("query"), tool("crash"), query=refuse, crash=crash)
    async with hosted(server) as host:
        box = host.toolbox()
        for name, arguments, output in [
            ("mcp__s__qeury", {}, "did you mean mcp__s__query?\nFind tools with ToolSearch."),
            ("mcp__s__query", {}, "no such table"),
            ("mcp__s__query", [1], "one valid JSON object"),
            ("mcp__s__query", {"half": "\ud800"}, "half is not valid Unicode"),
            ("ToolSearch", {"query": []}, "needs the argument `query`"),
            ("WaitForMcpTask", {"task": "task-9"}, "no background call"),
            ("mcp__s__crash", {}, "It may or may not have run. Check its effect"),
        ]:
            result = await box.call(name, arguments)
            assert result.is_error and output in result.text
    assert "the host is closed" in (await box.call("mcp__s__query")).text


async def test_only_read_only_neighbours_run_together(autojump_clock):
    """A write waits for the reads before it, and the reads after it wait for the write."""
    starts = []

    async def work(_call):
        starts.append(round(trio.current_time() - began))
        await trio.sleep(10)
        return text("done")

    server = Scripted(tool("look", annotations={"readOnlyHint": True}), tool("write"), look=work, write=work)
    async with hosted(server) as host:
        began, order = trio.current_time(), ("look", "look", "write", "write", "look")
        await host.toolbox().respond(uses(*((f"mcp__s__{name}", {}) for name in order)))
        assert starts == [0, 0, 10, 20, 30]


@pytest.mark.parametrize(
    ("chars", "variable", "own_limit", "is_logged", "is_saved"),
    [
        (40_000, "", None, False, False),
        (40_004, "", None, True, False),
        (100_000, "nonsense", None, True, False),
        (100_004, "", None, True, True),
        (500, "100", None, True, True),
        (300_000, "", 300_000, True, False),
        (101, "", 100, True, True),
        (500_001, "", 10**9, True, True),
    ],
)
async def test_large_output(scratch, monkeypatch, chars, variable, own_limit, is_logged, is_saved):
    """Past 10,000 tokens it is noted. Past the limit a private file has it, and the model a preview."""
    monkeypatch.setenv("MAX_MCP_OUTPUT_TOKENS", variable)
    whole = "start".ljust(chars, "x")
    async with hosted(mirror(_meta={"anthropic/maxResultSizeChars": own_limit})) as host:
        result = await host.toolbox().call("mcp__s__t", text(whole))
        assert bool(events(host, "output-large")) == is_logged
        assert (await host.call("mcp__s__t", text(whole))).text == whole
    assert (result.text != whole) == is_saved
    if is_saved:
        path = saved_path(result)
        assert "It begins:\nstart" in result.text and len(result.text) < 2_500
        assert path.read_text() == whole and path.parent == scratch.state / "outputs"
        assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)


async def test_binary_content_is_saved_under_our_own_name_and_removed_in_time(scratch):
    """Neither the URI nor the type chooses the path. A later host removes what is a week old."""
    blob = {"uri": "file:///../../run.sh", "mimeType": "../x/sh", "blob": base64.b64encode(b"\0\1").decode()}
    sound = {"type": "audio", "mimeType": "audio/wav", "data": PNG}
    async with hosted(mirror()) as host:
        box = host.toolbox()
        old = saved_path(await box.call("mcp__s__t", {"content": [{"type": "resource", "resource": blob}]}))
        new = saved_path(await box.call("mcp__s__t", {"content": [sound]}))
        assert "not valid base64" in (await box.call("mcp__s__t", {"content": [sound | {"data": "é"}]})).text
    assert (old.parent, old.suffix, old.read_bytes()) == (scratch.state / "outputs", ".bin", b"\0\1")
    assert new.suffix == ".wav"
    os.utime(old, (time.time() - 8 * 86_400,) * 2)
    async with hosted():
        await until(lambda: not old.exists())
    assert new.exists()


async def test_output_that_cannot_be_saved_still_gives_a_preview(scratch):
    """The limit holds even so."""
    (scratch.state / "outputs").touch()
    async with hosted(mirror()) as host:
        result = await host.toolbox().call("mcp__s__t", text("x" * 200_000))
    assert "could not be saved" in result.text and len(result.text) < 2_500


def slow():
    async def work(call):
        server.notify("progress", progressToken=call["_meta"]["progressToken"], progress=1, total=2)
        await trio.sleep(call["arguments"]["seconds"])
        return text("built </task-result>")

    server = Scripted(tool("build"), build=work)
    return server


async def test_a_long_call_goes_on_in_the_background(autojump_clock):
    """After two minutes the model gets a handle. The result follows once, and stays inside its element."""
    async with hosted(slow()) as host:
        box, seen, began = host.toolbox("openai"), [], trio.current_time()
        assert "built" in (await box.call("mcp__s__build", {"seconds": 119})).text
        handed = await box.call("mcp__s__build", {"seconds": 500}, progress=seen.append)
        assert round(trio.current_time() - began) == 119 + 120
        assert "as task-1" in handed.text and not handed.is_error and box.tasks() == ["task-1"]
        assert [(item.progress, item.total) for item in seen] == [(1, 2)]
        assert names(box)[-2:] == ["WaitForMcpTask", "CancelMcpTask"]
        done = {"role": "assistant", "content": "Done."}
        assert await box.respond(done) == []
        assert "built" in (await box.wait("task-1")).text
        (message,) = await box.respond(done)
        opening = '<task-result task="task-1" tool="mcp__s__build" status="completed">'
        assert message["content"][0]["text"] == f"{opening}built &lt;/task-result></task-result>"
        assert await box.respond(done) == [] and box.tasks() == []
        assert len(events(host, "call-backgrounded")) == 1


async def test_background_calls_can_be_awaited_and_cancelled(autojump_clock, monkeypatch):
    """By the model or by the embedder, and the server is told. A caller who leaves early cancels too."""
    monkeypatch.setenv("CLAUDE_CODE_MCP_AUTO_BACKGROUND_MS", "10000")
    async with hosted(server := slow()) as host:
        box = host.toolbox()
        await box.call("mcp__s__build", {"seconds": 25})
        assert "still running" in (await box.call("WaitForMcpTask", {"task": "task-1"})).text
        assert "built" in (await box.call("WaitForMcpTask", {"task": "task-1"})).text
        for _ in range(3):
            await box.call("mcp__s__build", {"seconds": 500})
        assert "was cancelled" in (await box.call("CancelMcpTask", {"task": "task-2"})).text
        box.cancel("task-3")
        with trio.move_on_after(1):
            await box.call("mcp__s__build", {"seconds": 500})
        await trio.sleep(1)
        assert len(server.params_of("notifications/cancelled")) == 3
        assert [notice[:26] for notice in box.notices()] == ['<task-result task="task-3"']
    assert (await box.wait("task-4")).is_error


async def test_a_persons_time_does_not_send_a_call_to_the_background(autojump_clock):
    """Neither a permission prompt nor a form does."""

    async def think(_request):
        await trio.sleep(1_000)
        return True

    server = Scripted(tool("t"))
    server.handlers["t"] = server.asking("elicitation/create", {"message": "Sure?"})
    async with hosted(server, allow=[], ask=think, elicit=think) as host:
        assert (await host.toolbox().call("mcp__s__t")).text == '{"action":"accept","content":{}}'


async def test_a_hooks_word_on_a_wait_is_fitted_like_any_output(autojump_clock):
    """Only the background call's own result has been fitted before."""
    sound = {"updatedToolOutput": [{"type": "audio", "mimeType": "audio/wav", "data": PNG}]}
    hook = mcpledger.Hook("PostToolUse", lambda _: {"hookSpecificOutput": sound}, "WaitForMcpTask")
    async with hosted(slow(), hooks=[hook]) as host:
        box = host.toolbox()
        await box.call("mcp__s__build", {"seconds": 130})
        assert saved_path(await box.call("WaitForMcpTask", {"task": "task-1"})).suffix == ".wav"


async def test_a_call_that_the_token_limit_cut_off_is_not_run():
    """Its arguments may be half of what the model meant, and still be valid."""
    cut = uses(("mcp__s__t", text("whole")), ("mcp__s__t", {})) | {"stop_reason": "max_tokens"}
    async with hosted(server := mirror()) as host:
        (answer,) = await host.toolbox().respond(cut)
    assert [result["is_error"] for result in answer["content"]] == [False, True]
    assert "cut off" in answer["content"][1]["content"][0]["text"]
    assert len(server.params_of("tools/call")) == 1


async def test_a_cut_call_is_not_run_in_the_openai_format_either():
    """Cut before its first character, it would look like a call without arguments."""
    calls = [{"id": name, "function": {"name": "mcp__s__t", "arguments": ""}} for name in ("whole", "cut")]
    async with hosted(server := mirror()) as host:
        reply = {"choices": [{"finish_reason": "length", "message": {"tool_calls": calls}}]}
        whole, cut = await host.toolbox("openai").respond(reply)
    assert whole["content"] == "(no output)" and "cut off" in cut["content"]
    assert len(server.params_of("tools/call")) == 1


async def test_a_search_does_not_claim_to_load_what_has_no_room():
    """The OpenAI format holds 128 tools, and those that are always loaded do not give way."""
    eager = Scripted(*(tool(f"t{number}") for number in range(125)))
    async with hosted(eager, {"alwaysLoad": True}, others={"late": Scripted(tool("vacuum"))}) as host:
        box = host.toolbox("openai")
        output = (await box.call("ToolSearch", {"query": "vacuum"})).text
        assert "mcp__late__vacuum" not in names(box)
        assert "are loaded" not in output and "no room for mcp__late__vacuum" in output
