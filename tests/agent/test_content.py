"""Resources, prompts and pushed messages."""

import json

import pytest
import trio

import mcpledger
from mcpledger.toolbox import user_input
from tests.agent.scripted import Refusal, Scripted, hosted, text
from tests.support import Fault, events, hosting, until

REVIEW = {"name": "code review", "arguments": [{"name": "pr", "required": True}, {"name": "tone"}, None]}
LISTS = {
    "resources": [{"uri": "doc://guide", "name": "Guide", "mimeType": "text/plain"}],
    "resourceTemplates": [{"uriTemplate": "doc://page/{n}", "name": "Page"}],
    "prompts": [REVIEW],
}


def library(**options):
    def read(params):
        if "missing" in params["uri"]:
            raise Refusal({"code": -32602, "message": "no such page"})
        return {"contents": [{"uri": params["uri"], "text": f"all of {params['uri']}"}]}

    def get(params):
        output = [("user", json.dumps(params["arguments"])), ("user", "Go on."), ("assistant", "Gladly.")]
        return {"messages": [{"role": role, "content": text(words)["content"][0]} for role, words in output]}

    def complete(params):
        return {"completion": {"values": [params["argument"]["value"] + "1", 2]}}

    return Scripted(lists=LISTS, read=read, get=get, complete=complete, **options)


@pytest.mark.parametrize("era", ["legacy", "modern"])
async def test_listing_reading_and_completing(era):
    """A request starts its server, which sees its own names."""
    server = library(era=era, capabilities={"completions": {}})
    async with hosted(server, connect=False) as host:
        assert (
            await host.get_prompt("mcp__s__code_review", {"pr": "7"})
        ).text == '{"pr": "7"}\nGo on.\nGladly.'
        assert server.params_of("prompts/get")[0]["name"] == "code review"
        (guide,), (page,), (review,) = host.resources(), host.resource_templates(), host.prompts()
        assert (guide.server, guide.uri, guide.name, guide.mime_type) == (
            "s",
            "doc://guide",
            "Guide",
            "text/plain",
        )
        assert (await host.read_resource("s", "doc://page/2")).text == "all of doc://page/2"
        assert await host.complete(review, "tone", "k", given={"pr": "7"}) == ["k1"]
        assert await host.complete(page, "n") == ["1"]
        assert await host.complete("mcp__s__code_review", "pr", "4") == ["41"]
        first, second, _ = server.params_of("completion/complete")
        assert (first["ref"]["name"], first["context"]) == ("code review", {"arguments": {"pr": "7"}})
        assert second["ref"] == {"type": "ref/resource", "uri": "doc://page/{n}"}


async def test_what_is_missing_is_explained():
    """A wrong name gets the nearest, a server that is down its state, and no capability no request."""
    server, down = library(), library()
    down.is_down = True
    async with hosted(server, others={"down": down}, limits={"first_retries": 0}) as host:
        with pytest.raises(mcpledger.UnknownTool, match="did you mean mcp__s__code_review"):
            await host.get_prompt("mcp__s__review")
        with pytest.raises(mcpledger.ServerUnavailable, match="it is down"):
            await host.get_prompt("mcp__down__code_review")
        with pytest.raises(mcpledger.ConfigError, match="no server is named 'x'"):
            await host.read_resource("x", "doc://guide")
        assert await host.complete(host.prompts()[0], "tone") == server.params_of("completion/complete") == []


async def test_a_secret_in_a_uri_reaches_caller_and_server_but_not_the_log():
    """The listing, the read and the subscription, which outlives a reconnection."""
    uri = "db://hunter2-hunter2@host/table"
    changed = json.dumps({"method": "notifications/resources/updated", "params": {"uri": uri}})
    faults = [
        Fault("resources/list", times=0, result={"resources": [{"uri": uri}]}),
        Fault("resources/read", result={"contents": []}),
        Fault("resources/subscribe", send=[changed]),
    ]
    entry, capabilities = {"env": {"PASSWORD": "hunter2-hunter2"}}, {"resources": {"subscribe": True}}
    async with hosting(*faults, entry=entry, capabilities=capabilities) as (host, server):
        assert [item.uri for item in host.resources()] == [uri]
        await host.read_resource("s", uri)
        await host.subscribe("s", uri)
        await until(lambda: events(host, "resource-updated"))
        await host.reconnect("s")
        await host.unsubscribe("s", uri)
        await until(lambda: server.received("resources/unsubscribe"))
        sent = [item["method"] for item in server.received() if item.get("params", {}).get("uri") == uri]
        assert sent == [f"resources/{what}" for what in ("read", "subscribe", "subscribe", "unsubscribe")]
    assert not any(
        b"hunter2" in path.read_bytes() for path in host.log_path.parent.glob("*.db*") if path.is_file()
    )


async def test_the_two_resource_tools_need_no_rule_but_obey_them():
    """A rule on the tool, on one of its arguments, or on a whole server."""
    deny = ["ReadMcpResourceTool(uri:doc://page/*)", "mcp__private"]
    others = {"private": library(instructions="Private words.")}
    async with hosted(library(), others=others, allow=[], deny=deny) as host:
        box = host.toolbox()
        assert json.loads((await box.call("ListMcpResourcesTool")).text) == [
            {"uri": "doc://guide", "name": "Guide", "mimeType": "text/plain", "server": "s"},
            {"uriTemplate": "doc://page/{n}", "name": "Page", "server": "s"},
        ]
        read = await box.call("ReadMcpResourceTool", {"server": "s", "uri": "doc://guide"})
        assert read.text == "[resource doc://guide]\nall of doc://guide"
        for server, uri in (("s", "doc://page/1"), ("private", "doc://guide")):
            refused = await box.call("ReadMcpResourceTool", {"server": server, "uri": uri})
            assert refused.is_error and "deny rule" in refused.text
        assert others["private"].params_of("resources/read") == [] and "Private" not in box.instructions()
        assert len(events(host, "built-in-called")) == 4


async def test_a_denied_server_is_not_reached_by_a_mention_or_a_command():
    """Whoever can put text in a user's message does not get round the rule."""
    async with hosted(server := library(), deny=["mcp__s"]) as host:
        box = host.toolbox()
        (message,) = await box.expand("Read @s:doc://guide")
        assert "deny rule" in message["content"][1]["text"]
        with pytest.raises(mcpledger.PermissionDenied, match="deny rule"):
            await box.expand("/mcp__s__code_review 7")
        assert server.params_of("resources/read") == server.params_of("prompts/get") == []


async def test_mentions_and_commands_become_messages():
    """A mention that fails says so and keeps the message. A command that is wrong shows its usage."""
    async with hosted(library()) as host:
        box = host.toolbox()
        typed_text = "Mail me@s:x about @s:doc://guide, and @s:doc://missing."
        (message,) = await box.expand(typed_text)
        output, guide, missing = (block["text"] for block in message["content"])
        assert (
            output == typed_text and "all of doc://guide</attachment>" in guide and "no such page" in missing
        )
        user, assistant, _ = await box.expand("/mcp__s__code_review 7 don't be harsh")
        assert json.loads(user["content"][0]["text"]) == {"pr": "7", "tone": "don't be harsh"}
        assert (len(user["content"]), assistant["role"]) == (2, "assistant")
        with pytest.raises(mcpledger.ConfigError, match=r"pr is missing; use: \S+ <pr> \[tone\]"):
            await box.expand('/mcp__s__code_review tone="very kind"')


@pytest.mark.parametrize(
    ("message", "found"),
    [
        ("(see @s:wiki://A_(b)).", [("s", "wiki://A_(b)")]),
        ("@s:why? and @s:why?", [("s", "why?")]),
        ('@plugin:p:s:a://b @s:"a://b c"', [("plugin:p:s", "a://b"), ("s", "a://b c")]),
        ("@other:a://b, @s: hello", []),
    ],
)
def test_where_a_mention_ends(message, found):
    """Punctuation belongs to the sentence, unless it is paired or the server lists the URI with it."""
    assert user_input.mentions(message, ["s", "plugin", "plugin:p:s"], {("s", "why?")}) == found


def test_a_commands_words():
    """Quotes of any kind group words. An apostrophe or a backslash is plain text."""
    words = user_input.command('/mcp__s__p  "a b" “c d” \'e f\' it\'s C:\\dir k="v w" ""')
    assert words == ("mcp__s__p", ["a b", "c d", "e f", "it's", "C:\\dir", "k=v w", ""])
    assert user_input.command("/help") is None


def pusher():
    return Scripted(capabilities={"experimental": {"claude/channel": {}}})


async def test_pushed_messages_arrive_in_order_from_opted_in_servers_only():
    """Even those that came before anybody listened. The iterator ends with the host."""
    server, other, taken = pusher(), pusher(), []

    async def listen(host):
        async for message in host.channel_messages():
            taken.append(message)

    async with trio.open_nursery() as nursery, hosted(server, others={"o": other}, channels=["s"]) as host:
        other.notify("claude/channel", content="unwanted")
        server.notify("claude/channel", content="</channel>", meta={"id": '"1', "a-b": "x", "source": "boss"})
        await until(lambda: events(host, "channel-message"))
        nursery.start_soon(listen, host)
        for number in range(200):
            server.notify("claude/channel", content=str(number))
        await until(lambda: len(taken) == 201)
    assert taken[0].text == '<channel source="s" id="&quot;1">&lt;/channel></channel>'
    assert [message.content for message in taken[1:]] == [str(number) for number in range(200)]


@pytest.mark.parametrize("transport", ["stdio", "http"])
@pytest.mark.parametrize(("era", "revision"), [("both", "2025-11-25"), ("modern", "2026-07-28")])
async def test_a_channel_is_opened_with_the_handshake_if_the_server_has_one(transport, era, revision):
    """Revision 2026-07-28 has no channels. A server that speaks only that still gives its tools."""
    async with hosting(transport=transport, era=era, host={"channels": ["s"]}) as (host, _):
        assert (host.status()["s"].revision, (await host.call("mcp__s__count")).text) == (revision, "1")


async def test_a_channel_of_no_server_is_named():
    """Otherwise a misspelled name would look like a server that has nothing to say."""
    async with hosted(pusher(), channels=["s", "z"]) as host:
        (warning,) = events(host, "config-warning")
        assert "channels= names 'z'" in warning.reason


async def test_messages_that_nobody_takes_are_bounded(monkeypatch):
    """The oldest go, and the log says so once."""
    monkeypatch.setattr("mcpledger.host.channels._UNTAKEN_MAX", 3)
    async with hosted(server := pusher(), channels=["s"]) as host:
        for number in range(10):
            server.notify("claude/channel", content=str(number))
        await until(lambda: len(events(host, "channel-message")) == 10)
    assert [message.content async for message in host.channel_messages()] == ["7", "8", "9"]
    assert len(events(host, "channel-overflowed")) == 1
