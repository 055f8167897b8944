"""Deferred tools, the search that loads them, and a prefix that stays put."""

import pytest
import trio

from mcpledger.toolbox import search
from mcpledger.toolbox.search import ToolIndex
from mcpledger.tools.values import Tool
from tests.agent.scripted import Scripted, hosted, names, tool, uses
from tests.support import events

OWN = ["ToolSearch", "ListMcpResourcesTool", "ReadMcpResourceTool"]
CATALOGUE = [
    ("github", "create_issue", "Open a new issue in a repository."),
    ("github", "listPullRequests", "List the pull requests of a repository."),
    ("jira", "createIssue", "Create a ticket."),
    ("slack", "send-message", "Post to a channel. It can mention an issue."),
    ("web", "getHTTPHeaders", "Fetch a page's headers."),
    ("docs", "lookup", "查询天气 et le résumé"),
]


@pytest.fixture
def index():
    made = ToolIndex()
    made.update(Tool(f"mcp__{s}__{own}", s, about, {}, own, {}, "1") for s, own, about in CATALOGUE)
    yield made
    made.close()


@pytest.mark.parametrize(
    ("query", "best"),
    [
        ("pull request", "listPullRequests"),
        ("list_pull_requests", "listPullRequests"),
        ("sendMessage", "send-message"),
        ("sending messages", "send-message"),
        ("http", "getHTTPHeaders"),
        ("GitHub issue", "create_issue"),
        ("createIssue", "createIssue"),
        ("head", "getHTTPHeaders"),
        ("天气", "lookup"),
        ("resume", "lookup"),
        ('ticket" OR NEAR( * name: -', "createIssue"),
    ],
)
def test_the_best_match_comes_first(index, query, best):
    """Any spelling of a name, any form of a word, and no character is query syntax."""
    assert index.search(query, 5)[0].endswith(f"__{best}")


def test_a_word_after_plus_is_required(index):
    """The other words only rank."""
    assert index.search("+slack create issue", 5) == ["mcp__slack__send-message"]
    assert index.search("+GitHub +pullRequest", 5) == ["mcp__github__listPullRequests"]
    assert index.search("+absent issue", 5) == index.search("+ * ''", 5) == []
    assert index.search("issue", 5)[-1] == "mcp__slack__send-message"


async def test_only_names_and_instructions_until_a_search():
    """A search loads definitions for its own conversation alone, and the log has it."""
    marked = tool("marked", _meta={"anthropic/alwaysLoad": True})
    server = Scripted(
        tool("query", "Run SQL. " + "x" * 3000), tool("vacuum"), marked, instructions="Be gentle."
    )
    async with hosted(server) as host:
        box, other = host.toolbox("openai-responses"), host.toolbox("openai-responses")
        assert names(box) == [*OWN, "mcp__s__marked"]
        assert "Be gentle.\nDeferred tools: mcp__s__query, mcp__s__vacuum\n" in box.instructions()
        assert "- mcp__s__query: Run SQL." in (await box.call("ToolSearch", {"query": "sql"})).text
        assert len(box.definitions()[-1]["description"]) == 2048
        picked = await box.call("ToolSearch", {"query": "select:vacuum, mcp__s__querry"})
        assert "no tool named mcp__s__querry; did you mean mcp__s__query?" in picked.text
        assert names(box)[3:] == ["mcp__s__marked", "mcp__s__query", "mcp__s__vacuum"]
        assert (await other.call("mcp__s__vacuum")).text == "vacuum ran"
        assert names(other)[3:] == ["mcp__s__marked", "mcp__s__vacuum"]
        loads = [(event.toolbox, *event.tools) for event in events(host, "tools-loaded")]
        assert loads == [(1, "mcp__s__query"), (1, "mcp__s__vacuum"), (2, "mcp__s__vacuum")]
        assert [event.deferred for event in events(host, "tools-offered") if event.server] == [2, 2]


async def test_servers_that_come_and_go_leave_the_prefix_alone(autojump_clock):
    """The tools and the system prompt stay byte for byte, and the model hears of it once, at the end."""
    server, late = Scripted(tool("query")), Scripted(tool("early"), instructions="I am late.")
    late.delay = 20
    async with hosted(server, others={"a": late}, ready=False) as host:
        await host.wait_ready(1)
        box = host.toolbox()
        await box.call("mcp__s__query")
        before = box.definitions(), box.instructions()
        box.definitions()[-1]["cache_control"] = "a caller's own change"
        await host.wait_ready()
        server.crash()
        await trio.sleep(120)
        (message,) = await box.respond(uses(("mcp__s__query", {}), ("ToolSearch", {"query": "nothing"})))
        failure, miss, arrival, loss = message["content"]
        assert failure["is_error"] and "It was not run" in failure["content"][0]["text"]
        assert "not available, so their tools are missing: s (failed: " in miss["content"][0]["text"]
        assert "available now.\nI am late.\nDeferred tools: mcp__a__early" in arrival["text"]
        assert '<mcp-server name="s">\nNot available (failed' in loss["text"]
        server.is_down = False
        await host.reconnect("s")
        assert box.notices() == ['<mcp-server name="s">\nIt is available now.\n</mcp-server>']
        assert box.notices() == []
        assert (box.definitions()[:-1], box.instructions()) == before
        assert box.definitions()[-1]["defer_loading"]


async def test_a_search_waits_for_servers_and_follows_their_changes(autojump_clock):
    """It starts a server that was never asked, and a changed definition replaces the loaded one."""
    server = Scripted(tool("query", "Old words."))
    server.delay = 12
    async with hosted(server, connect=False) as host:
        box = host.toolbox()
        assert "mcp__s__query" in (await box.call("ToolSearch", {"query": "old"})).text
        server.lists["tools"] = [tool("query", "New words.")]
        server.notify("tools/list_changed")
        await trio.sleep(5)
        assert "No tool matches" in (await box.call("ToolSearch", {"query": "old"})).text
        assert box.definitions()[-1]["description"] == "New words."


@pytest.mark.parametrize(
    ("variable", "options", "entry", "is_deferred"),
    [
        ("true", {}, {}, True),
        (" False ", {}, {}, False),
        ("auto", {}, {}, False),
        ("auto:1", {}, {}, True),
        ("", {}, {"alwaysLoad": True}, False),
        ("", {"deny": ["ToolSearch"]}, {}, False),
    ],
)
async def test_when_tools_are_deferred(monkeypatch, variable, options, entry, is_deferred):
    """These tools take some 2.5% of the context."""
    monkeypatch.setenv("ENABLE_TOOL_SEARCH", variable)
    async with hosted(Scripted(*(tool(f"t{n}", "x" * 2000) for n in range(10))), entry, **options) as host:
        listed = names(host.toolbox())
        assert ("mcp__s__t0" not in listed) == is_deferred
        assert ("ToolSearch" in listed) == (is_deferred or bool(entry))


@pytest.mark.parametrize(
    "variable", ["ENABLE_TOOL_SEARCH", "MAX_MCP_OUTPUT_TOKENS", "CLAUDE_CODE_MCP_AUTO_BACKGROUND_MS"]
)
async def test_a_variable_that_makes_no_sense_is_named(monkeypatch, variable):
    """Its default holds, but not in silence."""
    monkeypatch.setenv(variable, "50k")
    async with hosted(Scripted(tool("t"))) as host:
        assert names(host.toolbox("openai")) == OWN
        (warning,) = events(host, "config-warning")
        assert warning.reason.startswith(f"{variable} is ignored")


async def test_a_denied_tool_cannot_be_found_and_leaves_when_the_rule_comes(scratch):
    """A deny rule is the one thing that takes a loaded definition away."""
    async with hosted(Scripted(tool("drop"), tool("keep")), project=".") as host:
        box = host.toolbox("openai")
        await box.call("ToolSearch", {"query": "drop keep"})
        (scratch.claude / "settings.json").write_text('{"permissions": {"deny": ["mcp__s__drop"]}}')
        await host.reload()
        assert "no tool named" in (await box.call("ToolSearch", {"query": "select:mcp__s__drop"})).text
        assert names(box) == [*OWN, "mcp__s__keep"]
        assert "Do not try it another way" in (await box.call("mcp__s__drop")).text


async def test_the_openai_limit_of_128_tools_holds():
    """Without search the rest are withheld. With it, the oldest result gives way."""
    async with hosted(Scripted(*(tool(f"t{n:03}") for n in range(130)))) as host:
        upfront, searching = host.toolbox("openai", search=False), host.toolbox("openai")
        assert (len(names(upfront)), len(upfront.withheld())) == (128, 5)
        for start in (0, 50, 100):
            wanted = ",".join(f"t{n:03}" for n in range(start, min(start + 50, 130)))
            await searching.call("ToolSearch", {"query": f"select:{wanted}"})
        assert names(searching) == [*OWN, *(f"mcp__s__t{n:03}" for n in range(5, 130))]
        await searching.call("ToolSearch", {"query": "select:t000,t005"})
        assert {"mcp__s__t000", "mcp__s__t005"} <= set(names(searching))


async def test_an_sqlite_without_fts5_is_named(monkeypatch):
    """Some Pythons are built so."""
    monkeypatch.setattr(search, "_TABLE", search._TABLE.replace("fts5", "fts0"))
    async with hosted(Scripted(tool("t"))) as host:
        assert "needs SQLite 3.27" in (await host.toolbox().call("ToolSearch", {"query": "t"})).text


def test_the_best_match_is_found_among_very_many():
    """Only some hundreds are scored, and the last tool of the list is still among them."""
    owns = [f"{verb}_{noun}_{n}" for n in range(400) for verb, noun in (("get", "order"), ("list", "user"))]
    tools = [Tool(own, "s", "Get or list an order of a user.", {}, own, {}, "1") for own in owns]
    tools += [Tool(own, "s", "", {}, own, {}, "1") for own in ("get_user_now", "refund")]
    index = ToolIndex()
    index.update(tools)
    for query, best in (
        ("get user", "get_user_now"),
        ("get user unheard", "get_user_now"),
        ("get a refund", "refund"),
    ):
        assert best in index.search(query, 5)
    assert all(name.startswith("list") for name in index.search("list", 5))
    index.close()
