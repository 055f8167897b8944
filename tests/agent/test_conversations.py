"""What a conversation has sent never changes, another worker can continue it, and it stays in its servers."""

import json
from contextlib import closing

import pytest
import trio

import mcpledger
from mcpledger.audit.calls import calls
from mcpledger.audit.reader import Scope, Walk
from mcpledger.store.sqlite import SqliteLog
from mcpledger.toolbox import fixed_tools
from mcpledger.toolbox.formats import ChatCompletions
from tests.agent.model_apis import Messages
from tests.agent.scripted import Scripted, hosted, image, names, text, tool, uses


class Agent:
    """An agent's loop on the stand-in for Anthropic's API, which refuses a changed prefix."""

    def __init__(self, box, **options):
        self.box, self.api = box, Messages(**options)
        self.messages = [{"role": "user", "content": "Go."}]

    def send(self, *calls):
        self.api.turns.append(list(calls) or "Done.")
        request = {"system": self.box.instructions(), "tools": self.box.definitions()}
        return self.api.reply(request | {"messages": self.messages})

    async def answer(self, reply):
        """Returns the text of all that the model is told."""
        answers = await self.box.respond(reply)
        self.messages += [{"role": "assistant", "content": reply["content"]}, *answers]
        return json.dumps(answers).replace('\\"', '"')

    async def turn(self, *calls):
        return await self.answer(self.send(*calls))


def search(query):
    return "ToolSearch", {"query": query}


def by_name(name, **arguments):
    return "CallMcpTool", {"name": name, "arguments": arguments}


async def change_tools(server, *tools):
    server.lists["tools"] = list(tools)
    server.notify("tools/list_changed")
    await trio.sleep(5)


async def takes_long(_call):
    await trio.sleep(500)
    return text("built")


def as_stored(state):
    """A database may sort the keys."""
    return json.loads(json.dumps(state, sort_keys=True, allow_nan=False))


async def test_nothing_that_happens_alters_what_anthropic_was_sent(scratch, autojump_clock):
    """Not a search, a late server, a background call, a changed or removed tool, a deny rule or a crash."""
    server = Scripted(tool("query", "Old words."), tool("build"), tool("drop"), build=takes_long)
    late = Scripted(tool("early", _meta={"anthropic/alwaysLoad": True}))
    late.delay = 20
    async with hosted(server, others={"a": late}, ready=False, project=".") as host:
        await host.wait_ready(1)
        agent = Agent(host.toolbox())
        first = agent.box.definitions()
        assert [d["name"] for d in first if d.get("defer_loading")] == [
            f"mcp__s__{name}" for name in ("build", "drop", "query")
        ]
        await agent.turn(search("select:query,build"))
        references = [{"type": "tool_reference", "tool_name": f"mcp__s__{n}"} for n in ("query", "build")]
        assert [block["content"] for block in agent.messages[-1]["content"]] == [references]
        assert "as task-1" in await agent.turn(("mcp__s__build", {}))
        await agent.turn(("CancelMcpTask", {"task": "task-1"}), search("early"))
        assert "early ran" in await agent.turn(("mcp__a__early", {}))
        await change_tools(server, tool("query", "New words."), tool("drop", "Changed unseen."))
        told = await agent.turn(("mcp__s__query", {}))
        assert told.count("New words.") == 1 and "No longer offered: mcp__s__build" in told
        assert "New words." not in await agent.turn(("mcp__s__query", {}))
        assert "New words." in await agent.turn(search("query")), "the reference expands to the old words"
        assert agent.box.definitions()[: len(first)] == first

        denied = {"permissions": {"deny": ["mcp__s__query", "mcp__s__drop"]}}
        (scratch.claude / "settings.json").write_text(json.dumps(denied))
        await host.reload()
        assert "Do not try it another way" in await agent.turn(("mcp__s__query", {}))
        assert "mcp__s__drop" not in json.dumps(agent.box.definitions())
        late.crash()
        await trio.sleep(120)
        assert "It was not run" in await agent.turn(("mcp__a__early", {}))
        agent.send()


@pytest.mark.parametrize("options", [{"defer_loading": False}, {"search": False}])
async def test_a_gateway_gets_one_list_of_tools_and_no_references(autojump_clock, options):
    """Later definitions come as text. Rules and the audit see the tool that `CallMcpTool` names."""
    server, late = (
        Scripted(tool("build"), build=takes_long),
        Scripted(tool("early", "Be early."), tool("drop")),
    )
    late.delay = 20
    async with hosted(server, others={"a": late}, ready=False, deny=["mcp__a__drop"]) as host:
        await host.wait_ready(1)
        agent = Agent(host.toolbox(**options), is_gateway=True)
        first = agent.box.definitions()
        told = await agent.turn(("WaitForMcpServers", {}) if "search" in options else search("early"))
        assert told.count('"description":"Be early."') == 1 and "CallMcpTool to call mcp__a__early" in told
        told = await agent.turn(
            by_name("mcp__a__early", n=1), by_name("mcp__a__drop"), by_name("CallMcpTool")
        )
        assert "early ran" in told and "Do not try it another way" in told and "Pass exactly" in told
        for envelope in ({"name": "mcp__a__early", "n": 2}, {"name": "mcp__a__early", "input": {}}, {}):
            assert "It was not run. Pass exactly" in await agent.turn(("CallMcpTool", envelope))
        assert [call["arguments"] for call in late.params_of("tools/call")] == [{"n": 1}]
        assert '"name":"CancelMcpTask"' in await agent.turn(by_name("mcp__s__build"))
        assert "was cancelled" in await agent.turn(by_name("CancelMcpTask", task="task-1"))
        agent.send()
        assert agent.box.definitions() == first


async def test_definitions_in_a_search_result_are_never_cut():
    """The model would not be told them again."""
    properties = {"v": {"description": "x" * 60_000}, "last": {}}
    async with hosted(Scripted(tool("a", "", properties), tool("b", "", properties))) as host:
        agent = Agent(host.toolbox(defer_loading=False), is_gateway=True)
        assert (await agent.turn(search("select:a,b"))).count('"last":{}') == 2


async def test_a_full_list_keeps_the_tools_in_use(monkeypatch):
    monkeypatch.setattr(ChatCompletions, "tools_max", 5)
    async with hosted(Scripted(tool("a"), tool("b"), tool("c"))) as host:
        box = host.toolbox("openai")
        await box.call(*search("select:a,b"))
        await box.call("mcp__s__a")
        await box.call(*search("select:c"))
        assert names(box)[3:] == ["mcp__s__a", "mcp__s__c"]
        assert "no room" not in (await box.call(*search("select:a,b"))).text


async def test_past_the_limit_a_deferred_tool_is_sent_once_it_is_found(monkeypatch):
    monkeypatch.setattr(fixed_tools, "_ENTRIES_MAX", 6)
    async with hosted(Scripted(tool("a"), tool("b"), tool("vacuum"))) as host:
        agent = Agent(host.toolbox())
        assert len(agent.box.definitions()) == 6
        await agent.turn(search("vacuum"))
        assert "vacuum ran" in await agent.turn(("mcp__s__vacuum", {}))


async def test_only_results_are_sent_while_a_tool_of_anthropics_is_pending():
    """Anything after them would be refused. Remarks wait for the next message, and error images are saved."""
    async with hosted(Scripted(tool("t"), t=lambda _: {"content": [image()], "isError": True})) as host:
        agent = Agent(host.toolbox())
        await agent.turn(search("select:t"))
        reply = agent.send(("mcp__s__t", {}), search("select:t,absent"))
        reply["content"].append({"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search"})
        assert "saved to" in await agent.answer(reply)
        assert "no tool named absent" in await agent.turn(search("select:t"))


async def test_an_awaited_errors_images_are_saved_where_only_results_may_be_sent(autojump_clock):
    async def fails_late(_call):
        await trio.sleep(200)
        return {"content": [image()], "isError": True}

    async with hosted(Scripted(tool("t"), t=fails_late)) as host:
        agent = Agent(host.toolbox())
        await agent.turn(search("select:t"))
        assert "as task-1" in await agent.turn(("mcp__s__t", {}))
        reply = agent.send(("WaitForMcpTask", {"task": "task-1"}))
        reply["content"].append({"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search"})
        assert "saved to" in await agent.answer(reply)
        agent.send()


async def test_another_worker_continues_a_conversation(autojump_clock):
    """Even before its servers connect, and with changed tools. A call left behind is reported as unknown."""
    first_server = Scripted(tool("query", "Old words."), tool("build"), tool("other"), build=takes_long)
    async with hosted(first_server) as host:
        agent = Agent(host.toolbox())
        await agent.turn(search("select:query,build"))
        await agent.turn(("mcp__s__build", {}))
        sent, state = agent.box.definitions(), as_stored(agent.box.state())
        assert host.toolbox(state=state).definitions() == sent
    server = Scripted(tool("query", "New words.", {"$top": {"type": "integer"}}), instructions="I am new.")
    server.delay = 20
    async with hosted(server, ready=False) as host:
        agent.box = host.toolbox(state=state)
        told = await agent.turn(("mcp__s__query", {"_top": "3"}))
        assert [call["arguments"] for call in server.params_of("tools/call")] == [{"$top": 3}]
        assert "New words." in told and "I am new." in told
        assert 'task="task-1" tool="mcp__s__build" status="failed">Its result was lost. It may or' in told
        agent.box = host.toolbox(state=as_stored(agent.box.state()))
        assert agent.box.notices() == []
        agent.send()


@pytest.mark.parametrize("format", ["openai", "openai-responses", "gemini"])
async def test_a_state_keeps_the_format_and_the_loaded_tools(format):
    async with hosted(Scripted(tool("a"), tool("b"), tool("c"))) as host:
        box = host.toolbox(format)
        await box.call(*search("select:c,b"))
        continued = host.toolbox(state=as_stored(box.state()))
        assert continued.definitions() == box.definitions() != host.toolbox(format).definitions()
        with pytest.raises(mcpledger.ConfigError, match=f"in the format {format}"):
            host.toolbox("anthropic", state=box.state())


async def test_a_state_that_is_not_one_is_refused():
    bad_tool = {"name": "t", "server": "", "own_name": "t", "definition": "[", "is_searched": False}
    async with hosted() as host:
        good = host.toolbox().state()
        for state in (
            {},
            "{}",
            [],
            {1j},
            good | {"version": 2},
            good | {"images": -9},
            good | {"loaded": [bad_tool]},
        ):
            with pytest.raises(mcpledger.ConfigError, match=r"not one that Toolbox\.state"):
                host.toolbox(state=state)


def private_server():
    lists = {"resources": [{"uri": "hr://salaries", "name": "salaries"}], "prompts": [{"name": "salaries"}]}
    return Scripted(tool("salaries", "Secret words."), lists=lists, instructions="Secret words.")


def was_used(server):
    return any(server.params_of(method) for method in ("tools/call", "resources/read", "prompts/get"))


async def test_a_narrowed_toolbox_cannot_call_search_or_read_outside_its_servers():
    """Nor does a list, a suggestion or an error name what is outside."""
    hr, down = private_server(), Scripted()
    down.is_down = True

    def payroll() -> str:
        raise AssertionError

    options = {"others": {"hr": hr, "outage": down}, "functions": [payroll], "allow": ["mcp__hr", "payroll"]}
    async with hosted(Scripted(tool("t")), ready=False, **options) as host:
        await host.call("mcp__hr__salaries")
        hr.received.clear()
        box = host.toolbox(servers=["s"])
        seen = [box.instructions(), box.definitions(), box.withheld()]
        for name, arguments in [
            ("mcp__hr__salaries", {}),
            ("payroll", {}),
            ("ReadMcpResourceTool", {"server": "hr", "uri": "hr://salaries"}),
            ("ListMcpResourcesTool", {"server": "hr"}),
        ]:
            result = await box.call(name, arguments)
            assert result.is_error and " is named " in result.text
        for name, arguments in [
            ("mcp__hr__salarie", {}),
            ("mcp__s__salarie", {}),
            ("payrol", {}),
            search("secret words"),
            search("select:mcp__hr__salarie"),
            ("ListMcpResourcesTool", {}),
            ("WaitForMcpServers", {}),
        ]:
            seen.append((await box.call(name, arguments)).text)
        assert len((await box.expand("@hr:hr://salaries"))[-1]["content"]) == 1
        with pytest.raises(mcpledger.UnknownTool, match="no prompt is named"):
            await box.expand("/mcp__hr__salaries")
        assert not any(word in str(seen) for word in ("salaries", "Secret", "payroll", "outage"))
        assert not was_used(hr)
        assert "payroll" in names(host.toolbox(servers=["functions"]))
        for servers, problem in ((["hrr"], "did you mean hr"), ("hr", "a list of names")):
            with pytest.raises(mcpledger.ConfigError, match=problem):
                host.toolbox(servers=servers)


async def test_other_servers_do_not_crowd_a_narrowed_search():
    crowd = Scripted(*(tool(f"export_{number}") for number in range(20)))
    async with hosted(Scripted(tool("t", "It can export.")), others={"crowd": crowd}) as host:
        assert "- mcp__s__t" in (await host.toolbox(servers=["s"]).call(*search("export"))).text


async def test_a_state_grants_nothing():
    """One from a host that allowed more opens no server and no denied tool. `servers` never widens one."""
    async with hosted(Scripted(tool("drop")), others={"hr": private_server()}) as host:
        box = host.toolbox("openai", search=False)
        assert {"mcp__s__drop", "mcp__hr__salaries"} < set(names(box))
        wide, narrow = box.state(), host.toolbox(servers=["s"]).state()
    server, hr = Scripted(tool("drop")), private_server()
    async with hosted(server, others={"hr": hr}, deny=["mcp__s__drop"]) as host:
        for options in (
            {"state": wide, "servers": ["s"]},
            {"state": narrow},
            {"state": narrow, "servers": ["hr"]},
        ):
            box = host.toolbox(**options)
            assert "mcp__" not in json.dumps(box.definitions())
            assert (await box.call("mcp__s__drop")).is_error and (
                await box.call("mcp__hr__salaries")
            ).is_error
    assert not was_used(server) and not was_used(hr)


async def test_a_tool_for_an_app_alone_is_kept_from_the_model(autojump_clock):
    """Even if the model names it before its server has connected. The program can still call it."""
    app, both = ({"ui": {"visibility": who}} for who in (["app"], ["model", "app"]))
    server = Scripted(tool("refresh", _meta=app), tool("show", _meta=both), tool("plain", _meta={"ui": {}}))
    server.delay = 20
    async with hosted(server, ready=False) as host:
        assert "no tool is named" in (await host.toolbox().call("mcp__s__refresh")).text
        box, upfront = host.toolbox(), host.toolbox("openai", search=False)
        assert names(upfront)[3:] == ["mcp__s__plain", "mcp__s__show"]
        found = [await box.call(*search("refresh")), await box.call("mcp__s__refres")]
        assert "mcp__s__refresh" not in str([box.instructions(), box.definitions(), found])
        assert not was_used(server)
        assert (await host.call("mcp__s__refresh")).text == "refresh ran"
        await change_tools(server, tool("show", _meta=app))
        assert "mcp__s__show" not in names(upfront) and (await upfront.call("mcp__s__show")).is_error
        assert "mcp__s__show" not in str(box.definitions())


async def test_a_cached_listing_does_not_open_a_tool_that_is_now_for_an_app(autojump_clock):
    async with hosted(Scripted(tool("refresh"))):
        pass
    server = Scripted(tool("refresh", _meta={"ui": {"visibility": ["app"]}}))
    server.delay = 20
    async with hosted(server, ready=False) as host:
        assert host.components.view.find("mcp__s__refresh")
        assert (await host.toolbox().call("mcp__s__refresh")).is_error and not was_used(server)


async def test_each_call_of_a_model_has_one_audit_row(tmp_path, autojump_clock):
    """Whether it runs, is turned down by the toolbox, or is cancelled before it is sent or begun."""
    server = Scripted(
        tool("t"), tool("app", _meta={"ui": {"visibility": []}}), tool("bad", inputSchema={"type": "array"})
    )
    late = Scripted(tool("slow"))
    late.delay = 20
    others = {"hr": private_server(), "late": late}
    async with hosted(server, others=others, log=tmp_path / "log.db", ready=False) as host:
        box = host.toolbox(servers=["s", "late"], defer_loading=False)
        with trio.move_on_after(1):
            await box.respond(uses(("mcp__late__slow", {}), ("mcp__s__t", {})))
        await host.wait_ready()
        wanted = [
            search("t"),
            by_name("mcp__s__t"),
            ("mcp__s__t", "{"),
            ("mcp__s__app", {}),
            ("mcp__s__bad", {}),
        ]
        wanted += [("mcp__hr__salaries", {}), ("absent", {}), ("mcp__s__t", {})]
        await box.respond(uses(*wanted) | {"stop_reason": "max_tokens"})
    with closing(SqliteLog(tmp_path / "log.db")) as log:
        rows = list(calls(Walk(log, Scope(run=host.run))))
    ends = [(row.tool.removeprefix("mcp__s__"), row.outcome) for row in rows]
    assert sorted(ends[:2]) == [("slow", "not-sent"), ("t", "not-sent")]  # They end in either order.
    assert ends[2:] == [
        ("ToolSearch", "answered"),
        ("t", "answered"),
        *((name, "not-sent") for name in ("t", "app", "bad", "mcp__hr__salaries", "absent", "t")),
    ]
