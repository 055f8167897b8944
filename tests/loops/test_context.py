"""Code that serves a call sees its caller's context variables, never the opener's or another caller's."""

import contextvars
import math
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import anyio
import pytest
import trio
from mcp.server.mcpserver import MCPServer

import mcpledger
from mcpledger import aio, sync
from tests.agent.scripted import Scripted, hosted, text, tool
from tests.loops.test_callbacks import QUESTIONS
from tests.support import Fault, FaultyServer

USER = contextvars.ContextVar("user", default="nobody")
USERS = ("ada", "bob", "nobody")
PLACES = (
    *("ask", "PreToolUse", "PostToolUse", "progress", "elicit", "sample"),
    *("plain function", "async function", "plain tool", "async tool", "resource"),
)


class Program:
    """Uses every kind of callback. For each, `seen` holds whose call it served and what `USER` was."""

    def __init__(self, asking, working):
        self.seen = defaultdict(list)
        inside = MCPServer("inside", log_level="WARNING")

        def plain_function(user: str) -> None:
            self.note("plain function", user)

        async def async_function(user: str) -> None:
            await anyio.sleep(0.001)
            self.note("async function", user)
            USER.set("a function")  # This must reach no later call.

        @inside.tool()
        def plain_tool(user: str) -> None:
            self.note("plain tool", user)

        @inside.tool()
        async def async_tool(user: str) -> None:
            await anyio.sleep(0.001)
            self.note("async tool", user)

        @inside.resource("note://{user}")
        def resource(user: str) -> str:
            return self.note("resource", user, "text")

        def hook(event):
            return mcpledger.Hook(event, lambda given: self.note(event, given["tool_input"]["user"]))

        # Each user has a server that asks questions, so the server's name says whose they are.
        self.options = {
            "servers": {"inside": inside, "working": working.entry} | asking,
            "functions": [plain_function, async_function],
            "hooks": [hook("PreToolUse"), hook("PostToolUse")],
            "ask": lambda request: self.note("ask", request.arguments["user"], True),
            "elicit": lambda request: self.note("elicit", request.server, "accept"),
            "sample": lambda request: self.note("sample", request.server, "yes"),
        }

    def note(self, place, user, answer=None):
        self.seen[place].append((user, USER.get()))
        return answer

    def calls(self, host, user):
        if user != "nobody":
            USER.set(user)
        for kind in ("async", "plain"):
            yield host.call(f"{kind}_function", {"user": user})
            yield host.call(f"mcp__inside__{kind}_tool", {"user": user})
        yield host.read_resource("inside", f"note://{user}")
        arguments = {"user": user, "seconds": 0.01, "step": 0.01}
        yield host.call("mcp__working__sleep", arguments, progress=lambda _: self.note("progress", user))
        yield host.call(f"mcp__{user}__echo", {"user": user})


async def run_async(program, module):
    async def as_user(user):
        for call in program.calls(host, user):
            await call

    before = USER.set("the opener")
    async with module.open_host(**program.options) as host:
        USER.reset(before)
        await host.wait_ready()
        async with anyio.create_task_group() as tasks:
            for user in USERS:
                tasks.start_soon(as_user, user)


def run_blocking(program):
    def as_user(user):
        return contextvars.Context().run(list, program.calls(host, user))

    USER.set("the opener")
    with sync.open_host(**program.options) as host, ThreadPoolExecutor(3) as pool:
        host.wait_ready()
        list(pool.map(as_user, USERS))


@pytest.mark.parametrize("loop", ["trio", "asyncio", "none"])
def test_each_callback_runs_as_the_caller_whose_call_it_serves(loop):
    questions = Fault("tools/call", result={"resultType": "input_required", "inputRequests": QUESTIONS})
    with FaultyServer(era="modern") as working, ExitStack() as stack:
        asking = {user: stack.enter_context(FaultyServer(questions, era="modern")).entry for user in USERS}
        program = Program(asking, working)
        if loop == "none":
            contextvars.Context().run(run_blocking, program)
        else:
            anyio.run(run_async, program, mcpledger if loop == "trio" else aio, backend=loop)
    expected = {(user, user) for user in USERS}
    assert {place: set(seen) for place, seen in program.seen.items()} == dict.fromkeys(PLACES, expected)


async def test_functions_get_and_return_exact_values():
    def echo(value) -> dict:
        return {"value": value, "nan": float("nan")}

    async with mcpledger.open_host(servers={}, functions=[echo], allow=["echo"]) as host:
        result = await host.call("echo", {"value": 10**30})
    assert result.structured_content["value"] == 10**30
    assert math.isnan(result.structured_content["nan"])


async def test_a_late_question_of_a_cancelled_call_does_not_run_as_the_next_caller(autojump_clock):
    form = {"message": "Sure?", "requestedSchema": {"type": "object", "properties": {}}}

    async def late(call):
        await trio.sleep(2)
        return await server.asking("elicitation/create", form)(call)

    async def slow(_call):
        await trio.sleep(5)
        return text("done")

    seen, server = [], Scripted(tool("late"), tool("slow"), late=late, slow=slow)
    async with hosted(server, elicit=lambda _request: seen.append(USER.get())) as host:
        USER.set("ada")
        await host.call("mcp__s__late")
        with trio.move_on_after(1):
            await host.call("mcp__s__late")
        USER.set("bob")
        await host.call("mcp__s__slow")
        await trio.sleep(3600)
        await host.call("mcp__s__late")
    assert seen == ["ada", "nobody", "bob"]
