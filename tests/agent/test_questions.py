"""Forms, URLs and completions that servers ask for, in the legacy and the stateless protocol."""

import pytest
import trio

import mcpledger
from tests.agent.scripted import Refusal, Scripted, hosted, text, tool
from tests.support import events

FIELDS = {
    "name": {"type": "string"},
    "age": {"type": "integer", "minimum": 18, "default": 30},
    "when": {"type": "string", "format": "date-time"},
}
FORM = {"message": "Who?", "requestedSchema": {"type": "object", "properties": FIELDS, "required": ["name"]}}
VISIT = {"mode": "url", "message": "Pay.", "url": "http://127.0.0.1/pay", "elicitationId": "e1"}


@pytest.fixture(params=["legacy", "modern"])
def asker(request):
    def make(params, method="elicitation/create"):
        server = Scripted(tool("ask"), tool("other"), era=request.param)
        server.handlers["ask"] = server.asking(method, params)
        return server

    return make


async def answer_to(host):
    return (await host.call("mcp__s__ask", timeout=5)).structured_content


async def test_answers_reach_the_server_with_defaults(asker):
    """Each way to answer means one action, and what the form did not ask for stays here."""
    accepted = {"action": "accept", "content": {"name": "Ada", "age": 30}}
    cases = [
        ({"name": "Ada", "unasked": 1}, accepted),
        ({"action": "accept", "content": {"name": "Ada"}}, accepted),
        (None, {"action": "decline"}),
        (False, {"action": "decline"}),
        ("cancel", {"action": "cancel"}),
    ]
    answers = iter(cases)
    async with hosted(asker(FORM), elicit=lambda _request: next(answers)[0]) as host:
        assert [await answer_to(host) for _ in cases] == [expected for _, expected in cases]


@pytest.mark.parametrize(
    ("elicit", "message"),
    [
        (lambda _: {"age": 17}, "age must be at least 18; name is required"),
        (lambda _: {"name": "Ada", "when": "private"}, "when must be a valid date-time"),
        (lambda _: 42, "an answer is the form's fields"),
        (lambda _: {}["private"], "it raised KeyError"),
    ],
)
async def test_a_bad_answer_fails_that_call_only(asker, elicit, message):
    """It is never sent, and the log has none of its values."""
    async with hosted(asker(FORM), elicit=elicit) as host:
        with pytest.raises(mcpledger.ServerError, match=message):
            await answer_to(host)
        assert (await host.call("mcp__s__other")).text == "other ran"
        assert "private" not in str([event.data for event in events(host, "input-given")])


async def test_deadlines_pause_while_a_person_answers(asker, autojump_clock):
    """Other calls go on meanwhile."""

    async def think(_request):
        assert (await host.call("mcp__s__other")).text == "other ran"
        await trio.sleep(3_600)
        return {"name": "Ada"}

    async with hosted(asker(FORM), elicit=think) as host:
        assert (await answer_to(host))["action"] == "accept"


async def test_a_url_needs_consent_and_must_be_a_web_address(asker):
    """The callback sees the whole URL, and never one that would run a program or mislead about its host."""
    seen = []
    async with hosted(asker(VISIT), elicit=lambda request: seen.append(request) or True) as host:
        assert await answer_to(host) == {"action": "accept"}
    for url in ("file:///nothing", "javascript:void(0)", "http://127.0.0.1\\@localhost/"):
        async with hosted(asker(VISIT | {"url": url}), elicit=seen.append) as host:
            with pytest.raises(mcpledger.ServerError, match="no http or https URL"):
                await answer_to(host)
    assert [(item.server, item.mode, item.url) for item in seen] == [("s", "url", VISIT["url"])]


@pytest.mark.parametrize(("consents", "refusals", "sent"), [(True, 1, 2), (False, 1, 1), (True, 9, 2)])
async def test_a_request_that_needs_a_visit_is_sent_once_more(consents, refusals, sent):
    """Only after consent, and never in a loop."""

    def guarded(_call):
        if len(server.params_of("tools/call")) <= refusals:
            raise Refusal({"code": -32042, "message": "Visit first.", "data": {"elicitations": [VISIT]}})
        return text("paid")

    server = Scripted(tool("t"), t=guarded)
    async with hosted(server, elicit=lambda _request: consents) as host:
        assert (await host.toolbox().call("mcp__s__t")).is_error == (sent <= refusals)
    assert len(server.params_of("tools/call")) == sent
    assert len(events(host, "call-started")) == 1
    assert [ended.code for ended in events(host, "call-ended")] == [-32042 if sent <= refusals else None]


async def test_sampling_is_offered_only_with_a_callback(asker):
    """Text is enough for an answer."""
    asked = {"messages": [{"role": "user", "content": {"type": "text", "text": "Hi"}}], "maxTokens": 9}
    async with hosted(server := asker(asked, "sampling/createMessage")) as host:
        with pytest.raises(mcpledger.ServerError):
            await answer_to(host)
    assert "'sampling'" not in str(server.received)
    async with hosted(server, sample=lambda request: request.messages[0]["content"]["text"] + "!") as host:
        assert (await answer_to(host))["content"] == {"type": "text", "text": "Hi!"}
    assert "'sampling'" in str(server.received)


async def test_a_root_that_is_not_there_is_not_offered(asker, scratch):
    async with hosted(asker({}, "roots/list"), roots=[scratch.project, "missing"]) as host:
        assert await answer_to(host) == {"roots": [{"uri": scratch.project.as_uri(), "name": "project"}]}


async def test_a_first_call_gives_the_server_time_to_take_on_its_roots(autojump_clock):
    """As the npm filesystem server does, this one asks as it starts and applies the answer later."""
    roots = []

    async def take_roots():
        answer = await server.asking("roots/list", {})({})
        await trio.sleep(0.1)
        roots.extend(answer["structuredContent"]["roots"])

    class Asking(Scripted):
        async def send(self, message):
            if message.get("method") == "notifications/initialized":
                self._nursery.start_soon(take_roots)
                await trio.sleep(0.001)
            await super().send(message)

    server = Asking(tool("t"), t=lambda _call: {"content": [], "structuredContent": {"roots": len(roots)}})
    async with hosted(server, {"roots": True}, ready=False) as host:
        assert (await host.call("mcp__s__t")).structured_content == {"roots": 1}
