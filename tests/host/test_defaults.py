"""What a host does, and refuses to do, when nobody has chosen otherwise."""

import json

import pytest

import mcpledger
from tests.store.test_journal import full_disk
from tests.support import Fault, FaultyServer, hosting, until

ASKS_FOR_ROOTS = Fault("tools/call:echo", send=['{"jsonrpc":"2.0","id":"r","method":"roots/list"}'])


@pytest.mark.parametrize(
    ("entry", "options", "offered"),
    [({}, {}, None), ({"roots": True}, {}, "project"), ({}, {"roots": ["shared"]}, "shared")],
)
async def test_a_project_is_no_root_unless_somebody_says_so(scratch, entry, options, offered):
    """A server may use the roots in place of the folder that its arguments confine it to."""
    (scratch.project / "shared").mkdir()
    with FaultyServer(ASKS_FOR_ROOTS) as server:
        (scratch.claude / ".claude.json").write_text(json.dumps({"mcpServers": {"s": server.entry | entry}}))
        async with mcpledger.open_host(project=".", allow=["mcp__s"], **options) as host:
            await host.call("mcp__s__echo")
            (answer,) = await until(lambda: [sent for sent in server.received() if sent.get("id") == "r"])
        capabilities = server.received("initialize")[0]["params"]["capabilities"]
    assert ("roots" in capabilities) == bool(offered)
    assert [root["name"] for root in answer.get("result", {}).get("roots", [])] == [offered] * bool(offered)


async def test_no_hook_built_in_tool_or_question_runs_while_the_log_cannot_be_written():
    ran = []
    options = {"hooks": [mcpledger.Hook("PreToolUse", ran.append, "mcp__s__echo")], "ask": ran.append}
    async with hosting(host=options | {"allow": []}) as (host, _):
        box = host.toolbox(search=True)
        box.definitions()
        for name, arguments in [
            ("mcp__s__echo", {}),
            ("mcp__s__count", {}),
            ("ToolSearch", {"query": "echo"}),
        ]:
            assert not (await box.call("ListMcpResourcesTool")).is_error  # The log works until the next call.
            with full_disk():
                result = await box.call(name, arguments)
            assert result.is_error and "cannot write the log" in result.text
    assert ran == []
