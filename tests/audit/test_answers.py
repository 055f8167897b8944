"""The five questions, on logs whose right answers are known by construction."""

import csv
import io
import json
from pathlib import Path

import pytest

from mcpledger.audit.calls import calls
from mcpledger.audit.decisions import decisions
from mcpledger.audit.exposure import exposure
from mcpledger.audit.health import Durations, health
from mcpledger.audit.reader import Scope, Walk
from mcpledger.audit.whatif import Proposal, what_if
from mcpledger.config.locations import Locations, decision_store
from mcpledger.events.kinds import auth, gates, lifecycle, model
from mcpledger.events.specs import Verdict
from mcpledger.store.decisions import Decisions
from mcpledger.store.sqlite import SqliteLog
from tests.store.logs import TUESDAY, Scribe, connected
from tests.support import hosting

DAY = 86_400_000
ASKED = Verdict(True, "permission", who="bob")
DENIED = Verdict(False, "permission", "mcp__db__drop")


def walk(path, **scope):
    return Walk(SqliteLog(path), Scope(**scope))


def test_each_call_has_its_outcome_and_its_authority(path):
    dead = Scribe(path, "dead", TUESDAY).connect("db", "query", "drop")
    dead.call("db", ms=40).call("db", verdict=ASKED, is_error=True).call(
        "db", "drop", "denied", verdict=DENIED
    )
    dead.call("db", outcome=None).die()
    live = Scribe(path, "live").connect("db").call("db", outcome=None)
    rows = list(calls(walk(path)))
    assert [
        (row.run, row.tool, row.outcome, row.is_error, row.duration_ms, row.who or row.rule) for row in rows
    ] == [
        ("dead", "query", "answered", False, 40, "mcp__db"),
        ("dead", "query", "answered", True, 1, "bob"),
        ("dead", "drop", "denied", False, 1, "mcp__db__drop"),
        ("dead", "query", "unknown", False, None, "mcp__db"),
        ("live", "query", None, False, None, "mcp__db"),
    ]
    assert (rows[0].time, rows[0].host, rows[0].file) == (
        "2026-03-03T09:00:00.000Z",
        "ada@box",
        "settings.json",
    )
    live.close()


@pytest.mark.parametrize(
    ("flags", "tools"),
    [
        (["--server", "files"], ["read"]),
        (["--tool", "drop", "--tool", "mcp__files__*"], ["drop", "read"]),
        (["--since", "2026-03-04T00:00Z"], ["drop", "read"]),
        (["--since", "2026-03-04T00:00Z", "--until", "2026-03-05T00:00Z"], ["drop"]),
        (["--since", "2h"], []),
    ],
)
def test_filters(path, command, flags, tools):
    scribe = Scribe(path, "a", TUESDAY).connect("db").connect("files")
    scribe.call("db").wait(DAY).call("db", "drop").wait(DAY).call("files", "read").close()
    printed = command("audit", "calls", "--log", path, "--json", *flags).out
    assert [json.loads(line)["tool"] for line in printed.splitlines()] == tools


@pytest.mark.parametrize("repeats", [1, 130])
def test_a_servers_text_stays_text_in_every_form(path, command, repeats):
    """A short table and a long one are printed by different code."""
    texts = ['=HYPERLINK("x")', " @SUM(1);+1", "12e345", "é\x1b]0;title\x07\x9b2J\u202e\nline"]
    scribe = Scribe(path, "a").connect("db")
    for text in texts * repeats:
        scribe.call("db", text, reason=text)
    scribe.close()
    table, as_csv, as_json = (
        command("audit", "calls", "--log", path, *f).out for f in ([], ["--csv"], ["--json"])
    )
    for printed, heading in ((table, 1), (as_csv, 1), (as_json, 0)):
        assert len(printed.splitlines()) == heading + 4 * repeats
        assert printed.replace("\n", "").isprintable()
    assert [json.loads(line)["tool"] for line in as_json.splitlines()[:4]] == texts
    cells = [row["tool"] for row in csv.DictReader(io.StringIO(as_csv))]
    assert cells[:3] == ['\'=HYPERLINK("x")', "'@SUM(1);'+1", "'12e345"]


def test_decisions_show_changes_and_not_what_each_run_restates(path):
    approval = gates.EntryDecided("bob", TUESDAY - DAY, approved=True)
    rejected = lifecycle.PolicyRejected("policy", "it matches", "deniedMcpServers", "managed.json")
    for day, (args, verdict) in enumerate(
        [("1", ()), ("1", ()), ("2", [rejected]), ("2", [rejected]), ("2", ())]
    ):
        scribe = Scribe(path, f"run-{day}", TUESDAY + day * DAY).say("db", approval)
        scribe.configure("db", *verdict, args=(args,), scope="project").close()
    Scribe(path, "last", TUESDAY + 9 * DAY).say("db", auth.SignedIn("x", "eve")).close()
    rows = decisions(walk(path))
    assert [(row.time[5:10], row.type, row.who, row.detail) for row in rows] == [
        ("03-02", "entry-decided", "bob", "approved by bob"),
        ("03-03", "configured", "", "stdio server in the project scope: run 1"),
        ("03-05", "configured", "", "args changed; stdio server in the project scope: run 2"),
        ("03-05", "policy-rejected", "", "it matches"),
        ("03-07", "configured", "", "no longer policy-rejected; stdio server in the project scope: run 2"),
        ("03-12", "signed-in", "eve", "by eve"),
    ]
    assert (rows[3].rule, rows[3].file) == ("deniedMcpServers", "managed.json")


def test_an_upgrade_is_not_reported_as_an_edit_of_the_entry(path, monkeypatch):
    """Releases differ in how they fingerprint an entry and its environment."""
    with monkeypatch.context() as patch:
        patch.setattr("mcpledger.actors.machine.RULES", 1)
        Scribe(path, "old", TUESDAY).configure("db", env={"A": "[secret:1]"}).configure("files").close()
    new = Scribe(path, "new", TUESDAY + DAY).configure("db", env={"A": "/a"}, identity="2")
    new.configure("files", args=("x",)).configure("db", env={"A": "/b"}, identity="3").close()
    assert [row.detail.partition("; stdio")[0] for row in decisions(walk(path))[2:]] == [
        "read by another release",
        "read by another release; args changed",
        "env changed",
    ]


def test_decisions_include_those_that_the_log_lacks(command):
    locations = Locations.from_environment()
    seen, unseen = gates.Switched("bob", TUESDAY, on=False), gates.Switched("eve", TUESDAY + DAY, on=True)
    decision_store(locations, Path.cwd()).synchronize(Decisions(), [("db", seen), ("db", unseen)])
    Scribe(locations.default_log(Path.cwd()), "a", TUESDAY).say("db", seen).close()
    rows = [json.loads(line) for line in command("audit", "decisions", "--json").out.splitlines()]
    assert [(row["who"], row["run"]) for row in rows] == [("bob", "a"), ("eve", "")]


@pytest.fixture
def with_outages(path):
    """Starting 1 s, up 60 s, down 4 s, up 20 s, down 16 s to the end."""
    scribe = Scribe(path, "a", TUESDAY).configure("db").wait(1_000).say("db", connected())
    for ms in range(1, 101):
        scribe.call("db", ms=ms, is_error=ms <= 4)
    scribe.call("db", outcome="denied", ms=0).call("db", outcome="unknown", ms=60_000 - 5_050)
    scribe.say("db", lifecycle.Expired("session"), lifecycle.Reconnecting("gone")).wait(1_000).fill(
        1, records=1
    )
    scribe.say("db", lifecycle.Reconnecting("still gone", 2)).wait(3_000).say("db", connected()).wait(20_000)
    scribe.say("db", lifecycle.Failed("exit 1", "connection")).wait(16_000).close()


def test_health(path, with_outages, command):
    [db] = health(walk(path))
    assert (db.up_ms, db.down_ms, db.uptime) == (80_000, 20_000, 0.8)
    assert (db.outages, db.reconnects, db.expiries, db.recover_p50_ms) == (2, 1, 1, 4_000)
    assert (db.calls, db.errors, db.p50_ms, db.p95_ms, db.p99_ms) == (101, 5, 50, 95, 99)
    row = command("audit", "health", "--log", path).out.splitlines()[1]
    assert " ".join(row.split()) == "db 80% 2 1 1 4 s 101 4.95% 50 ms 95 ms 99 ms"


def test_health_counts_only_the_time_asked_about(path, with_outages):
    [db] = health(walk(path, since=TUESDAY + 51_000, until=TUESDAY + 63_000))
    assert (db.up_ms, db.down_ms, db.outages, db.reconnects, db.calls) == (10_000, 2_000, 1, 0, 0)


def test_percentiles_keep_three_digits_in_bounded_room():
    durations = Durations()
    for ms in range(1, 100_001):
        durations.add(ms)
    assert (durations.percentile(95), len(durations.counts)) == (95_000, 2_800)


def test_what_could_be_called_on_tuesday(path):
    scribe = Scribe(path, "a", TUESDAY - DAY).connect("db", "query", "monday").connect("files", "read")
    scribe.say("files", lifecycle.Disabled()).list_tools("db", "query", "secret")
    scribe.say("db", lifecycle.ToolsHidden({"mcp__db__secret": DENIED}))
    scribe.wait(2 * DAY).list_tools("db", "query", "wednesday").close()
    tuesday = exposure(walk(path, since=TUESDAY, until=TUESDAY + 1_000))
    assert [(row.name, row.first_offered) for row in tuesday] == [
        ("mcp__db__query", "2026-03-03T09:00:00.000Z")
    ]
    assert [row.tool for row in exposure(walk(path))] == ["monday", "query", "wednesday", "read"]


def test_the_suggested_rules_drop_the_unused_and_no_recorded_call(path, command):
    scribe = Scribe(path, "a").connect("db", "query", "drop").connect("files", "read", "write")
    scribe.say("db", model.ToolsOffered(1, ("mcp__db__drop",)), model.ToolsLoaded(1, ("mcp__db__query",)))
    scribe.call("db").call("db").call("db", "drop", "denied", verdict=DENIED).close()
    rows = exposure(walk(path))
    assert [(row.tool, row.loaded, row.calls) for row in rows][:3] == [
        ("drop", 1, 0),
        ("query", 1, 2),
        ("read", 0, 0),
    ]
    assert all(row.tokens > 0 for row in rows)
    settings = command("audit", "exposure", "--log", path).out.splitlines()[-1]
    assert json.loads(settings) == {"permissions": {"deny": ["mcp__db__drop", "mcp__files"]}}
    assert (
        command("audit", "what-if", settings, "--log", path).out
        == "These settings would have refused nothing.\n"
    )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"deniedMcpServers": [{"serverName": "db"}]}, ["db refused", "query refused", "drop refused"]),
        ({"allowedMcpServers": [{"serverName": "db"}]}, ["web refused", "fetch refused"]),
        (
            {"deniedMcpServers": [{"serverUrl": "https://evil.example/*"}]},
            ["web undecided", "fetch undecided"],
        ),
        (
            {"permissions": {"deny": ["mcp__db__d*"], "ask": ["mcp__*"]}},
            ["query asked", "drop refused", "fetch asked"],
        ),
        ({"permissions": {"deny": ["mcp__db__query(sql:drop*)"]}}, ["query undecided"]),
        ({"permissions": {"defaultMode": "dontAsk"}}, ["drop refused"]),
        ({"allowManagedPermissionRulesOnly": True, "permissions": {"allow": ["mcp__web"]}}, ["query asked"]),
    ],
)
def test_what_if(path, settings, expected):
    scribe = (
        Scribe(path, "a").connect("db").connect("web", transport="http", command="", url="https://${HOST}/")
    )
    scribe.call("db").call("db", "drop", verdict=ASKED).call("db", "drop", "denied", verdict=DENIED)
    scribe.call("web", "fetch").fill(1, records=1).close()
    found = what_if(walk(path), Proposal(json.dumps(settings)))
    assert [f"{item.tool or item.server} {item.effect}" for item in found] == expected


async def test_what_if_reads_captured_arguments_of_a_real_host():
    async with hosting(host={"capture": "full"}) as (host, _):
        for text in ("fine", "secret plan"):
            await host.call("mcp__s__echo", {"text": text})
    proposal = Proposal('{"permissions": {"deny": ["mcp__s__echo(text:secret*)"]}}')
    [finding] = what_if(walk(host.log_path), proposal)
    assert (finding.effect, finding.seq) == ("refused", list(calls(walk(host.log_path)))[1].seq)


def test_settings_that_would_do_nothing_are_pointed_out(path, command):
    Scribe(path, "a").close()
    assert "have no permission rule" in command("audit", "what-if", '{"allow": ["x"]}', "--log", path).err
    assert "no such file" in command("audit", "what-if", "gone.json", "--log", path, status=2).err
