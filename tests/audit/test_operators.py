"""An answer never leaves out in silence what an operator would expect in it."""

import json
from pathlib import Path

import pytest

from mcpledger.audit.decisions import decisions
from mcpledger.audit.exposure import exposure
from mcpledger.audit.reader import Scope, Walk
from mcpledger.audit.whatif import Proposal, what_if
from mcpledger.events.kinds import gates, lifecycle
from mcpledger.events.specs import Verdict
from mcpledger.store import retention
from mcpledger.store.sqlite import SqliteLog
from mcpledger.store.views import fold_run
from tests.store.logs import TUESDAY, Scribe, sql, verified

DAY = 86_400_000


def walk(path, **scope):
    return Walk(SqliteLog(path), Scope(**scope))


def test_an_approval_shows_before_any_host_has_run(command):
    assert "no log yet" in command("audit", "decisions", status=2).err
    Path(".mcp.json").write_text('{"mcpServers": {"db": {"command": "db-server"}}}')
    command("approve", "db", "--yes")
    [row] = map(json.loads, command("audit", "decisions", "--json").out.splitlines())
    assert (row["server"], row["type"], row["seq"]) == ("db", "entry-decided", 1)


def test_a_servers_or_tools_decisions_include_all_that_bear_on_it(path):
    scribe = Scribe(path, "a", TUESDAY).connect("db", "query", "drop").connect("files")
    scribe.say("", gates.TrustDecided("bob", TUESDAY, trusted=True), gates.ChoicesReset("eve", TUESDAY))
    scribe.say("db", gates.ToolsPinned("bob", TUESDAY, {"drop": "1"}, approved=True))
    scribe.say("db", lifecycle.ToolsHidden({"mcp__db__drop": Verdict(False)})).close()

    def types(**scope):
        return [row.type for row in decisions(walk(path, **scope))]

    assert types(servers=("files",)) == ["configured", "trust-decided", "choices-reset"]
    assert types(tools=("drop",)) == types(tools=("mcp__db__drop",)) == ["tools-pinned", "tools-hidden"]
    assert types(tools=("query",)) == []


def test_a_question_about_a_time_that_retention_took_is_told_so(path, command):
    Scribe(path, "old", TUESDAY).connect("db").call("db").close()
    Scribe(path, "new").connect("db").call("db").close()
    assert not command("audit", "calls", "--log", path).err
    list(retention.prune(path, "ada", max_age=86_400))
    assert "retention has removed" in command("audit", "calls", "--log", path, "--until=2026-03-05").err
    assert not command("audit", "calls", "--log", path, "--run=new").err
    assert "retention" not in command("audit", "calls", "--log", path, "--since=0s").err


def test_a_period_that_ends_before_it_begins_is_refused(path, command):
    assert "later than" in command("audit", "calls", "--since=1h", "--until=2h", status=2).err


def test_what_if_sees_a_server_that_was_configured_before_the_period(path):
    Scribe(path, "ended", TUESDAY).connect("gone").close()
    Scribe(path, "long", TUESDAY).connect("db").wait(2 * DAY).close()
    found = what_if(walk(path, since=TUESDAY + DAY), Proposal('{"allowedMcpServers": []}'))
    assert [(item.server, item.time[:10]) for item in found] == [("db", "2026-03-04")]


def test_an_unused_tool_without_a_prefix_has_its_rule(path):
    Scribe(path, "a").connect("own", "read", prefix="").close()
    assert [row.deny for row in exposure(walk(path))] == ["read"]


@pytest.mark.unreplayable
@pytest.mark.parametrize("seq", [0, -5])
def test_a_record_inserted_before_the_first_is_found(path, command, seq):
    Scribe(path, "a").close()
    sql(path, "INSERT INTO records SELECT ?, run, body, hash FROM records WHERE seq = 1", seq)
    assert f"record {seq} was inserted" in command("verify", "--log", path, status=1).out


def test_a_small_bound_does_not_empty_the_log(path, command):
    Scribe(path, "a").connect("db").close()
    command("prune", "--log", path, "--max-size=300K")
    for flags in (["--max-age=0d"], ["--max-size=0M"], []):
        assert "--save needs" in command("prune", "--log", path, "--save", *flags, status=2).err
    assert verified(path).removed == 0


def test_a_killed_run_keeps_what_finds_its_processes(path):
    scribe = Scribe(path, "killed", TUESDAY).connect("db").say("db", lifecycle.ProcessStarted(7, 1.0))
    scribe.fill(2).die()
    log = SqliteLog(path)
    log.presence._marker("killed").touch()  # As `kill -9` leaves it.
    assert list(retention.prune(path, "ada", max_age=0))
    assert fold_run(log, "killed").servers["db"].processes == {7: 1.0}
    log.presence.forget("killed")
    list(retention.prune(path, "ada", max_age=0))
    assert log.runs() == []


@pytest.mark.unreplayable
def test_a_run_hidden_from_status_does_not_verify(path, command):
    Scribe(path, "a").close()
    sql(path, "DELETE FROM segments")
    assert "holds no run" in command("status", "--log", path, status=2).err
    assert "run a is missing from the index" in command("verify", "--log", path, status=1).out


@pytest.mark.unreplayable
def test_damage_is_not_blamed_on_the_host(path, command):
    Scribe(path, "a").connect("db").call("db").close()
    sql(path, "UPDATE records SET body = x'00' WHERE instr(body, 'call-ended')")
    assert "the log is damaged" in command("audit", "calls", "--log", path, status=2).out
    assert "Nothing" not in command("audit", "calls", "--log", path, "--server=x", status=2).err


@pytest.mark.unreplayable
def test_a_half_copied_log_claims_no_record_that_it_lacks(path, command):
    Scribe(path, "a").fill(40).close()
    Path("half").write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert "record 400 cannot be read" in command("status", "--log=half", "--at=400", status=2).err
