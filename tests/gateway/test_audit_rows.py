"""Each request through a gateway has one audit row, and it says what the client got."""

import pytest
from mcp import MCPError

from tests.gateway.harness import through
from tests.host.test_audit_rows import rows
from tests.support import Fault


@pytest.mark.parametrize(
    ("result", "reason"),
    [
        ({"content": [{"type": "image"}]}, "it answered, but not with a valid result"),
        ({"content": [{"type": "text", "text": "\ud800"}]}, "its result cannot be passed on exactly"),
        ({"content": []}, ""),
    ],
)
async def test_a_result_that_the_client_cannot_be_given_is_no_success(result, reason):
    async with through(Fault("tools/call", result=result)) as (client, host, _):
        assert (await client.call_tool("mcp__s__echo", {})).is_error == bool(reason)
    (row,) = rows(host.log_path, host.run)
    assert (row.server, row.outcome, row.is_error, row.reason) == ("s", "answered", bool(reason), reason)


async def test_a_prompt_or_resource_that_no_server_has_gets_a_row():
    async with through() as (client, host, _):
        with pytest.raises(MCPError, match="no prompt"):
            await client.get_prompt("missing")
        with pytest.raises(MCPError, match="not found"):
            await client.read_resource("note://missing")
    assert [(row.method, row.tool, row.outcome, row.reason) for row in rows(host.log_path, host.run)] == [
        ("prompts/get", "missing", "not-sent", "no prompt is named 'missing'"),
        ("resources/read", "note://missing", "not-sent", "Resource not found"),
    ]
