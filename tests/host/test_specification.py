"""Small duties of a client, as the specification words them."""

import pytest

import mcpledger
from tests.agent.scripted import Scripted, hosted, tool
from tests.support import events, until

SAMPLE = {"messages": [], "maxTokens": 9}


@pytest.mark.parametrize(
    ("method", "params", "code"),
    [
        ("sampling/createMessage", SAMPLE, -1),
        ("sampling/createMessage", SAMPLE | {"tools": [tool("t")]}, -32602),
        ("elicitation/create", {"mode": "voice", "message": "Speak."}, -32602),
    ],
)
async def test_a_question_that_is_refused_gets_the_code_for_why(method, params, code):
    server = Scripted(tool("ask"))
    server.handlers["ask"] = server.asking(method, params)
    async with hosted(server, sample=lambda _request: None, elicit=lambda _request: True) as host:
        with pytest.raises(mcpledger.ServerError) as raised:
            await host.call("mcp__s__ask")
    assert raised.value.code == code
    assert "callback failed" not in str(raised.value)


async def test_an_acknowledgement_is_checked_against_what_was_asked():
    server = Scripted(era="modern")
    async with hosted(server) as host:
        for uri in ("a://kept", "a://barred"):
            await host.subscribe("s", uri)
        await until(lambda: len(server.params_of("subscriptions/listen")) == 3)
        stream = {"io.modelcontextprotocol/subscriptionId": server.received[-1]["id"]}
        agreed = {"resourceSubscriptions": ["a://kept"]}
        server.lists["tools"] = [tool("unannounced")]
        server.notify("elicitation/complete", elicitationId="e1")
        server.notify("subscriptions/acknowledged", _meta=stream, notifications=agreed)
        await until(host.tools)
        assert [event.data["uri"] for event in events(host, "subscription-failed")] == ["a://barred"]
        assert not events(host, "noise")
