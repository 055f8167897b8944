"""The embedder's code runs on the embedder's side, and its faults stay with one call."""

import asyncio
import contextvars
import json
import threading

import pytest
from mcp.server.mcpserver import MCPServer

import mcpledger
from mcpledger import aio, sync
from mcpledger.gates.hooks import Hook
from tests.auth.authority import Authority
from tests.auth.people import visit
from tests.loops.hosts import aio_host, on_asyncio, our_threads, sync_host, until, wait_until
from tests.support import Fault, FaultyServer

CALLBACK_OPTIONS = {
    *("approve", "ask", "classifier", "elicit", "embed", "functions", "hooks", "sample", "sign_in"),
    *("progress", "login(sign_in=)"),
}
QUESTIONS = {
    "form": {"method": "elicitation/create", "params": {"message": "Sure?", "requestedSchema": {}}},
    "completion": {"method": "sampling/createMessage", "params": {"messages": [], "maxTokens": 1}},
}
ASKS = Fault("tools/call:sleep", result={"resultType": "input_required", "inputRequests": QUESTIONS})
REQUEST = contextvars.ContextVar("request", default="")


def place():
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return threading.current_thread()


class Everything:
    """Options that use every kind of callback. `places` says where each ran."""

    def __init__(self, project, server, authority, *, is_async):
        self.places, self.is_async = {}, is_async
        (project / ".mcp.json").write_text(json.dumps({"mcpServers": {"s": server.entry}}))
        inside = MCPServer("inside", log_level="WARNING")

        @inside.tool()
        async def locate() -> str:
            self.places["in-process server"] = place()
            return "here"

        async def function() -> None:
            self.places["functions"] = place()

        self.options = {
            "project": project,
            "servers": {"inside": inside, "guarded": authority.entry},
            "permission_mode": "auto",
            "functions": [function],
            "hooks": [Hook("PreToolUse", self.callback("hooks", None))],
            "sign_in": self.signer("sign_in"),
        }
        answers = {"approve": True, "classifier": None, "ask": True, "elicit": "accept", "sample": "yes"}
        answers["embed"] = lambda texts: [[1.0, len(text)] for text in texts]
        self.options |= {name: self.callback(name, answer) for name, answer in answers.items()}

    def callback(self, name, answer):
        def plain(request):
            self.places[name] = place()
            return answer(request) if callable(answer) else answer

        async def awaited(request):
            await asyncio.sleep(0)
            return plain(request)

        return awaited if self.is_async and name != "progress" else plain

    def signer(self, name):
        return self.callback(name, lambda request: threading.Thread(target=visit, args=[request.url]).start())

    def uses(self, host):
        yield lambda: host.wait_ready(60)
        yield lambda: host.call(
            "mcp__s__sleep", {"seconds": 0.01, "step": 0.01}, progress=self.callback("progress", None)
        )
        yield lambda: host.call("function")
        yield lambda: host.search("sleep")
        yield lambda: host.call("mcp__inside__locate")
        yield lambda: host.login("guarded", sign_in=self.signer("login(sign_in=)"))


@pytest.fixture(params=["plain", "async"])
def everything(request, scratch):
    with FaultyServer(ASKS, era="modern") as server, Authority() as authority:
        yield Everything(scratch.project, server, authority, is_async=request.param == "async")


@on_asyncio
async def test_under_asyncio_all_runs_on_the_callers_loop(everything):
    """Callbacks, plain or async, and functions and in-process servers can use the program's own objects."""
    async with aio.open_host(**everything.options) as host:
        for use in everything.uses(host):
            await use()
    if not everything.is_async:  # It may take long, so it gets a thread.
        assert isinstance(everything.places.pop("embed"), threading.Thread)
        everything.places["embed"] = place()
    assert everything.places == dict.fromkeys({*CALLBACK_OPTIONS, "in-process server"}, place())


def test_in_plain_code_a_calls_callbacks_run_in_its_thread(everything):
    """Other plain callbacks get a thread each. All that is async shares a loop that ends with the host."""
    with sync.open_host(**everything.options) as host:
        for use in everything.uses(host):
            use()
    places = everything.places
    assert places.keys() == {*CALLBACK_OPTIONS, "in-process server"}
    here = {name for name in places if places[name] is place()}
    on_loop = {name for name in places if places[name] is places["functions"]}
    if everything.is_async:
        assert (here, on_loop) == ({"progress"}, places.keys() - {"progress"})
    else:
        assert here >= {"ask", "classifier", "hooks", "progress", "login(sign_in=)", "elicit"}
        assert on_loop == {"functions", "in-process server"}
    assert places["functions"].is_closed()
    wait_until(lambda: not our_threads())


@on_asyncio
async def test_a_callback_sees_its_callers_context_and_can_use_the_host():
    """Context variables follow a call into its callback, which may itself call the host."""

    async def ask(_request):
        assert host.status()["s"].state == "connected"
        return (await host.call("mcp__s__echo", {"text": REQUEST.get()})).text == "good"

    async with aio_host(allow=["mcp__s__echo"], ask=ask) as (host, _):
        REQUEST.set("good")
        assert (await host.call("mcp__s__count")).text == "1"
        REQUEST.set("bad")
        with pytest.raises(mcpledger.PermissionDenied):
            await host.call("mcp__s__count")


def test_a_plain_callback_can_use_the_host():
    """The thread that waits for one call can make another from its callback."""

    def ask(_request):
        return host.call("mcp__s__echo", {"text": "yes"}).text == "yes"

    with sync_host(allow=["mcp__s__echo"], ask=ask) as (host, _):
        assert host.call("mcp__s__count").text == "1"


@pytest.mark.parametrize("error", [ValueError, asyncio.CancelledError])
@on_asyncio
async def test_a_failing_callback_means_no(error):
    """Even a stray cancellation refuses that one call, and cancels neither its caller nor the host."""

    async def ask(_request):
        raise error

    async with aio_host(allow=["mcp__s__sleep"], ask=ask) as (host, server):
        with pytest.raises(mcpledger.PermissionDenied, match="asking raised"):
            await host.call("mcp__s__count")
        steps = {"seconds": 0.01, "step": 0.01, "text": "on"}
        assert (await host.call("mcp__s__sleep", steps, progress=lambda _: 1 / 0)).text == "on"
        assert server.runs("count") == 0


@pytest.mark.parametrize("ending", ["caller", "deadline", "close"])
@on_asyncio
async def test_cancellation_reaches_the_embedders_code(ending):
    """A function is cancelled when its caller is, when its deadline passes, and when the host closes."""
    has_begun, has_cleaned_up = asyncio.Event(), asyncio.Event()

    async def hang() -> None:
        has_begun.set()
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.01)
            has_cleaned_up.set()

    async with aio.open_host(servers={}, functions=[hang], allow=["hang"]) as host:
        call = asyncio.create_task(host.call("hang", timeout=0.3 if ending == "deadline" else None))
        await has_begun.wait()
        if ending == "caller":
            call.cancel()
        if ending != "close":
            await until(has_cleaned_up.is_set)
    assert has_cleaned_up.is_set()
    expected = {"caller": asyncio.CancelledError, "deadline": mcpledger.CallTimeout}
    with pytest.raises(expected.get(ending, mcpledger.OutcomeUnknown)):
        await call
