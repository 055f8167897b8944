"""One question names the gate at which a server or tool went missing."""

import json

import pytest

import mcpledger
from tests.support import Fault, FaultyServer, hosting

TOOLS = [{"name": "read"}, {"name": "wipe"}, {"name": "rows.get"}, {"name": "odd", "inputSchema": 7}]
REFUSAL = {"code": -32603, "message": "no licence"}


async def test_each_of_the_eight_gates_is_named(machine):
    with (
        FaultyServer(tools=TOOLS) as good,
        FaultyServer(Fault("initialize", times=0, error=REFUSAL)) as rude,
    ):
        entries = {"db": good.entry, "rude": rude.entry, "absent": {"command": "no-such-program"}}
        machine.user_file(user=entries | {"banned": good.entry, "unset": {"url": "${WHERE}"}})
        machine.project_servers(theirs=good.entry)
        rules = {"deny": ["mcp__db__wipe"], "allow": ["mcp__db__rows.get"]}
        file = machine.settings("user", deniedMcpServers=[{"serverName": "banned"}], permissions=rules)
        async with mcpledger.open_host(project=".") as host:
            await host.wait_ready()
            expected = {
                "unset": ("config", "export WHERE="),
                "Banned": ("config", "did you mean banned?"),
                "mcp__dv__read": ("config", "did you mean mcp__db__read?"),
                "mcp__baned__drop_table": ("config", "did you mean mcp__banned__drop_table?"),
                "mcp__pg__drop_table": ("config", "the servers are"),
                "mcp__banned__read": ("policy", str(file)),
                "theirs": ("approval", "mcpledger approve theirs"),
                "mcp__absent": ("connection", "no-such-program"),
                "rude": ("negotiation", "no licence"),
                "mcp__db__raed": ("discovery", "did you mean mcp__db__read?"),
                "mcp__db__odd": ("adaptation", "inputSchema"),
                "wipe": ("permission", str(file)),
                "mcp__db__read": ("permission", "nobody to ask"),
                "mcp__db__rows_get": ("", "mcp__db__rows.get allows it"),
                "db": ("", "2 of 3"),
            }
            for name, (gate, text) in expected.items():
                found = host.why(name)
                assert (found.gate, text in str(found), bool(found.fix)) == (gate, True, bool(gate)), found


def test_the_command_starts_only_the_server_concerned_or_goes_by_the_log(machine, command):
    with FaultyServer(tools=TOOLS) as good, FaultyServer() as other:
        machine.user_file(user={"db": good.entry, "other": other.entry})
        found = json.loads(command("why", "mcp__db__odd", "--json", status=1).out)
        assert (found["gate"], len(good.pids), other.pids) == ("adaptation", 1, [])
        assert "adaptation gate" in command("why", "mcp__db__odd", "--no-connect", status=1).out
        assert len(good.pids) == 1
        machine.write(machine.locations.user_file, '{"mcpServers": {')
        assert ".claude.json cannot be read: line 1" in command("why", "db", status=1).out


async def test_the_command_answers_for_a_running_host(command):
    """An embedding program's servers and rules are in no file."""
    async with hosting(host={"deny": ["mcp__s__count"]}) as (_, server):
        done = command("why", "mcp__s__count", "--json", status=1)
        assert (json.loads(done.out)["rule"], len(server.pids)) == ("mcp__s__count", 1)


async def test_a_server_that_exited_is_told_of_restart():
    """One that never connected is not, since a restart would not help it."""
    with (
        FaultyServer(Fault("tools/call", exit=1)) as crashing,
        FaultyServer(Fault("initialize", times=0, error=REFUSAL)) as rude,
    ):
        servers = {"s": crashing.entry, "rude": rude.entry}
        async with mcpledger.open_host(servers=servers, allow=["mcp__s"]) as host:
            await host.wait_ready()
            with pytest.raises(mcpledger.OutcomeUnknown):
                await host.call("mcp__s__echo")
            assert '"restart": true' in host.why("s").fix
            assert "restart" not in host.why("rude").fix
