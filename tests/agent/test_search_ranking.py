"""`host.search`: exact names, queries that nothing fits, and search by meaning."""

import threading

import pytest
import trio

import mcpledger.sync
from mcpledger import ConfigError
from mcpledger.host import options
from tests.agent.scripted import Scripted, hosted, tool
from tests.support import FaultyServer, events

TOOLS = [
    tool("create_directory", "Create a directory."),
    tool("create_issue", "Create an issue."),
    tool("create_branch", "Create a branch."),
    tool("forecast", "Tell the weather."),
]
TOPICS = [("folder", "directory"), ("bug", "issue"), ("rain", "weather"), ("branch",), ("playlist",)]
TOPICS += [("bread",), ("logs",), ("violin",), ("tax",)]


def by_topic(texts, shared=0.01):
    """A model that knows a few synonyms. `shared` makes all texts alike, as some real models do."""
    return [[shared, *(any(word in text for word in words) for words in TOPICS)] for text in texts]


async def found(host, query, limit=5):
    return [tool.own_name for tool in await host.search(query, limit)]


def warnings(host):
    return [event.reason for event in events(host, "config-warning")]


async def test_named_tools_come_first_whatever_else_matches():
    """Decoys that repeat every word of the query do not push a named tool out."""
    query = "use `get_user`, mcp__s__listFiles and ping to sync user files."
    decoys = [tool(f"sync_user_files_{n}", query) for n in range(8)]
    server, other = (
        Scripted(*decoys, tool("get_user"), tool("listFiles"), tool("ping")),
        Scripted(tool("get_user")),
    )
    async with hosted(server, others={"other": other}) as host:
        assert await found(host, query, 4) == ["get_user", "listFiles", "ping", "get_user"]
        assert [tool.server for tool in await host.search("+other get_user listFiles")] == ["other"]


async def test_a_verb_alone_is_no_match():
    """A query that nothing fits loads nothing, and says so."""
    async with hosted(Scripted(*TOOLS)) as host:
        assert await found(host, "create a playlist") == []
        assert await found(host, "creating a playlist") == []
        assert await found(host, "create a new branch") == ["create_branch"]
        assert len(await found(host, "create")) == 3
        assert (
            "No tool matches" in (await host.toolbox().call("ToolSearch", {"query": "create playlist"})).text
        )


async def test_results_are_copies_and_bad_arguments_are_refused():
    """Editing a result changes nothing in the host."""
    async with hosted(Scripted(*TOOLS)) as host:
        (await host.search("weather"))[0].input_schema.clear()
        assert (await host.search("weather", 10**30))[0].input_schema
        for query, limit in ((None, 5), ("weather", 0), ("weather", "5")):
            with pytest.raises(ConfigError, match="a query as text, and a limit"):
                await host.search(query, limit)


@pytest.mark.parametrize("shared", [0.01, 2])
async def test_meaning_finds_synonyms_and_nothing_unrelated(shared):
    """A plain function runs off the host's thread. With `shared=2`, unrelated texts have a cosine of 0.8."""
    threads = set()

    def embed(texts):
        threads.add(threading.current_thread())
        return by_topic(texts, shared)

    async with hosted(Scripted(*TOOLS), embed=embed) as host:
        assert await found(host, "make a folder") == ["create_directory"]
        assert await found(host, "create a playlist") == []
        assert await found(host, "+weather folder") == ["forecast"]
        assert await found(host, "will it rain? create_branch") == ["create_branch", "forecast"]
        assert "mcp__s__create_issue" in (await host.toolbox().call("ToolSearch", {"query": "bug"})).text
    assert threads and threading.current_thread() not in threads


async def test_a_definition_is_embedded_once(autojump_clock):
    """A reconnection embeds nothing, and a change embeds only the tool that changed."""
    server, seen = Scripted(*TOOLS), []

    async def embed(texts):
        seen.extend(text for text in texts if text.startswith("s "))
        return by_topic(texts)

    async with hosted(server, embed=embed) as host:
        assert await found(host, "rain") == ["forecast"]
        await host.reconnect("s")
        server.lists["tools"][-1] = tool("forecast", "Predict a playlist.")
        server.notify("tools/list_changed")
        await trio.sleep(5)
        assert await found(host, "rain") == []
        assert seen[len(TOOLS) :] == ["s forecast: Predict a playlist."]


async def test_slow_vectors_hold_up_one_search_and_no_call(autojump_clock):
    """Keywords answer meanwhile."""
    may_answer = trio.Event()

    async def embed(texts):
        await may_answer.wait()
        return by_topic(texts)

    async with hosted(Scripted(*TOOLS), embed=embed) as host:
        began = trio.current_time()
        await host.call("mcp__s__forecast")
        assert [await found(host, "weather"), await found(host, "rain")] == [["forecast"], []]
        assert trio.current_time() - began == pytest.approx(20, abs=1)
        assert "still being made" in warnings(host)[0]
        may_answer.set()
        await trio.sleep(1)
        assert await found(host, "rain") == ["forecast"]


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (lambda texts: 1 / 0, "ZeroDivisionError"),
        (lambda texts: [[1.0]], "a vector of finite numbers for each text"),
        (lambda texts: [[float("nan")]] * len(texts), "a vector of finite numbers for each text"),
    ],
)
async def test_a_failing_function_is_reported_and_tried_again(autojump_clock, caplog, broken, message):
    """Keywords answer meanwhile, and the same failure is reported once."""
    current = broken

    async def embed(texts):
        return current(texts)

    async with hosted(Scripted(*TOOLS), embed=embed) as host:
        assert await found(host, "weather") == ["forecast"]
        await trio.sleep(100)
        (warning,) = warnings(host)
        assert message in warning and warning in caplog.text
        current = by_topic
        await trio.sleep(200)
        assert await found(host, "rain") == ["forecast"]


async def test_a_query_stays_out_of_the_log_when_embedding_it_fails(autojump_clock):
    """An API's error often quotes its input."""

    async def embed(texts):
        if "confidential" in texts[0]:
            raise ValueError(texts[0])
        return by_topic(texts)

    async with hosted(Scripted(*TOOLS), embed=embed) as host:
        assert await found(host, "confidential weather") == ["forecast"]
        assert warnings(host)[0].endswith("embedding a query failed with ValueError")
        await trio.sleep(31)
        assert await found(host, "rain") == ["forecast"]


def test_a_missing_model_or_package_is_named_at_once(tmp_path, monkeypatch):
    """The host does not open."""
    with pytest.raises(ConfigError, match=r"no embedding model in .* To fix"):
        mcpledger.open_host(embed=tmp_path)
    with pytest.raises(ConfigError, match="takes True, a model's folder or a function"):
        mcpledger.open_host(embed=3)
    monkeypatch.setattr(options, "find_spec", lambda name: name == "numpy")
    with pytest.raises(ConfigError, match=r"needs onnxruntime.* its extra `search`"):
        mcpledger.open_host(embed=True)


async def embed_async(texts):
    return by_topic(texts)


@pytest.mark.parametrize("embed", [by_topic, embed_async])
def test_the_blocking_host_searches_by_meaning(embed):
    """Either kind of function works there too."""
    with (
        FaultyServer(tools=TOOLS) as server,
        mcpledger.sync.open_host(servers={"s": server.entry}, embed=embed) as host,
    ):
        host.wait_ready()
        assert [tool.own_name for tool in host.search("rain")] == ["forecast"]
