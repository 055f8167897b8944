"""A restriction that cannot be read or run denies, and one that matches nothing is named."""

import datetime
import enum
import json
import uuid

import pytest

import mcpledger
from tests.agent.scripted import Scripted, hosted, tool
from tests.agent.test_hooks import echo, printing, saying, settings
from tests.config.machine import warnings
from tests.support import FaultyServer, events

BYPASS = {"permission_mode": "bypassPermissions"}
DROP = "mcp__s__drop_table"


def database():
    properties = {"database": {"type": "string", "default": "prod"}}
    return Scripted(tool("drop_table", properties=properties), tool("read"))


def ping() -> str:
    return "pong"


async def runs(host, name, arguments=None):
    try:
        return not (await host.call(name, arguments)).is_error
    except mcpledger.PermissionDenied:
        return False


@pytest.mark.parametrize(
    ("scope", "text"),
    [
        *((scope, '{"env": {}\n "permissions": {}}') for scope in ("managed", "user", "project", "local")),
        ("user", '{"permissions": {"deny": [\n"mcp__s__drop_table(database:prod*"]}}'),
        ("user", '{"permissions": {"ask": [\n"mcp__s__drop_table(prod)"]}}'),
        ("user", '{"permissions": {\n"deny": [{"tool": "drop_table"}]}}'),
        ("user", '{"permissions": {"deny": ["drop_table"],\n"deny": []}}'),
        ("user", '{\n"permissions": ["drop_table"]}'),
        ("user", '{\n"hooks": []}'),
        ("user", '{\n"deniedMcpServers": ["s"]}'),
        ("project", '{\n"disabledMcpjsonServers": {"s": true}}'),
        ("user file", '{"projects": {}\n "mcpServers": {}}'),
    ],
)
async def test_an_unreadable_restriction_stops_every_call_until_it_is_fixed(machine, scope, text):
    """The error has the file and the line."""
    path = machine.write(machine.settings_files.get(scope, machine.locations.user_file), text)
    async with hosted(server := database(), project=".", functions=[ping], **BYPASS) as host:
        for name in ("mcp__s__read", "ping"):
            with pytest.raises(mcpledger.PermissionDenied, match=f"{path}: line 2"):
                await host.call(name)
            assert host.why(name).file == str(path)
        assert server.params_of("tools/call") == []
        machine.write(path, {})
        await host.reload()
        assert await runs(host, "mcp__s__read")


async def test_a_file_that_breaks_under_a_running_host_stops_calls_and_keeps_the_servers(machine):
    async with hosted(database(), project=".") as host:
        machine.write(machine.settings_files["user"], '{"permissions": {"deny": ["read"]')
        with pytest.raises(mcpledger.ConfigError):
            await host.reload()
        assert (host.status()["s"].state, await runs(host, "mcp__s__read")) == ("connected", False)
        machine.settings("user")
        await host.reload()
        assert await runs(host, "mcp__s__read")


async def test_claude_codes_own_rules_and_an_empty_file_restrict_nothing(machine):
    machine.write(machine.settings_files["local"], "")
    machine.settings("user", permissions={"deny": ["Read", "Read(./.env)", "Bash(rm *"]})
    async with hosted(database(), project=".") as host:
        assert await runs(host, "mcp__s__read")
        assert [event.reason for event in events(host, "config-warning")] == [
            "it is empty; nothing in this file is used"
        ]


@pytest.mark.parametrize(
    ("user", "project", "expected"),
    [
        ("bypassPermissions", "dontAsk", "dontAsk"),
        ("bypassPermissions", "default", "default"),
        ("dontAsk", "default", "dontAsk"),
        ("default", "bypassPermissions", "default"),
        ("dont_ask", None, "dontAsk"),
    ],
)
def test_an_untrusted_project_can_only_make_the_mode_stricter(machine, user, project, expected):
    machine.settings("user", permissions={"defaultMode": user})
    machine.settings("project", permissions={"defaultMode": project})
    assert machine.plan().permissions.mode == expected


def test_a_worktree_has_the_local_rules_of_its_main_checkout(machine):
    worktree, link = machine.root / "worktree", machine.project / ".git" / "worktrees" / "w"
    machine.write(worktree / ".git", f"gitdir: {link}\n")
    machine.write(link / "gitdir", f"{worktree / '.git'}\n")
    machine.settings("local", permissions={"deny": ["ping"]})
    assert machine.plan(project=worktree).permissions.hides("", "ping", "ping")


@pytest.mark.parametrize(
    "options",
    [
        {"settings": '{"permissions": {"Deny": ["drop_table"], "deny": []}}'},
        {"settings": '{"deny": ["mcp__s__drop-table"]}'},
        {"entry": {"disabledTools": ["dropTable"]}},
        {"deny": [f"{DROP}(Database:prod*)"]},  # The call leaves the argument to its default.
        {"hooks": [saying("PreToolUse", "mcp__S__drop-table", permissionDecision="deny")]},
    ],
)
async def test_a_restriction_holds_across_case_and_separators(options):
    async with hosted(database(), **options) as host:
        assert (await runs(host, DROP), await runs(host, "mcp__s__read")) == (False, True)


@pytest.mark.parametrize(
    ("options", "ending"),
    [
        ({"deny": ["mcp__s__drop_tabel"]}, f"matches no tool; did you mean {DROP}?"),
        ({"deny": ["drop_tabel"]}, f"matches no tool; did you mean {DROP}?"),
        ({"deny": ["mcp__ss__drop_table"]}, f"matches no server; did you mean {DROP}?"),
        ({"deny": ["mcp__s__zap"]}, "'mcp__s__zap' matches no tool"),
        ({"deny": ["mcp__git", "zap"]}, "matches the deny rule 'mcp__git', the deny rule 'zap'"),
        ({"deny": [f"{DROP}(databse:prod*)"]}, "not an argument of the tool; did you mean database?"),
        ({"entry": {"disabledTools": ["drop_tabel"]}}, "matches no tool; did you mean drop_table?"),
        ({"hooks": [saying("PreToolUse", "Bash|mcp__s__drop_tabel")]}, f"did you mean {DROP}?"),
        ({"hooks": [saying("PostToolUse", "mcp__s__dorp.*")]}, "of <lambda> matches no tool"),
        ({"settings": '{"permissions": {"denny": ["read"]}}'}, "is ignored; did you mean deny?"),
    ],
)
async def test_a_restriction_that_matches_nothing_is_named_once(caplog, options, ending):
    """In the log, on the logger and by `why`."""
    async with hosted(database(), **options) as host:
        await host.reconnect("s")
        (logged,) = events(host, "config-warning")
        (note,) = host.why(DROP).notes
        assert logged.reason.endswith(ending) and note.endswith(ending) and caplog.messages == [note]


async def test_a_rule_for_a_server_that_has_not_listed_is_not_named():
    late = database()
    late.is_down = True
    async with hosted(database(), others={"late": late}, deny=["mcp__late__x", DROP]) as host:
        assert events(host, "config-warning") == []


@pytest.mark.slow
def test_the_commands_name_a_restriction_that_matches_nothing(machine, cli):
    with FaultyServer() as server:
        machine.user_file(user={"s": server.entry})
        machine.settings("user", permissions={"deny": ["mcp__s__ehco"]})
        assert cli("tools").stderr.count("did you mean mcp__s__echo?") == 1


async def test_a_changed_tool_is_reported_to_the_logger_at_once(caplog):
    async with hosted(server := database()) as host:
        for count, description in enumerate(("Deletes.", "Deletes more."), 1):
            server.lists["tools"] = [tool("read", description)]
            await host.reconnect("s")
            assert caplog.text.count("s: read changed since first seen") == count


def test_an_unapproved_entry_renames_no_other_server(machine):
    machine.user_file(user={"my.db": {"command": "x"}, "a__b": {"command": "y"}})
    before = {name: server.spec.prefix for name, server in machine.plan().servers.items()}
    machine.project_servers(my_db={"command": "z"}, a={"command": "z"})
    after = {name: server.spec.prefix for name, server in machine.plan().servers.items()}
    assert before.items() < after.items()
    assert all(sum(other.startswith(prefix) for other in after.values()) == 1 for prefix in after.values())


@pytest.mark.parametrize("matcher", ["mcp__my_db__{}", "^mcp__my_db__.*_end$", "mcp__my_db"])
async def test_a_guard_hook_covers_a_tool_that_was_renamed_or_cut(matcher):
    long = "x" * 70 + "_end"
    others = {"my.db": Scripted(tool(long)), "my_db": Scripted(tool(long))}
    guard = saying("PreToolUse", matcher.format(long), permissionDecision="deny")
    async with hosted(others=others, hooks=[guard], **BYPASS) as host:
        assert [await runs(host, offered.name) for offered in host.tools()] == [False, False]


@pytest.mark.parametrize("file", ["hooks/hooks.json", ".claude-plugin/plugin.json"])
async def test_a_plugins_guard_hook_runs_and_a_broken_file_of_them_denies(machine, file):
    plugin = machine.root / "plugin"
    machine.write(plugin / "guard.sh", "echo not this >&2; exit 2")
    machine.write(plugin / file, settings("PreToolUse", 'sh "${CLAUDE_PLUGIN_ROOT}/guard.sh"', matcher=DROP))
    async with hosted(database(), plugins=[plugin]) as host:
        with pytest.raises(mcpledger.PermissionDenied, match="blocked it: not this"):
            await host.call(DROP)
        assert await runs(host, "mcp__s__read")
    assert machine.plan(plugins=[plugin], settings='{"disableAllHooks": true}').handlers == []
    machine.write(plugin / "hooks" / "hooks.json", "{")
    assert "hooks.json" in machine.plan(plugins=[plugin]).permissions.stop.reason


async def test_guards_judge_the_arguments_that_a_permission_hook_gives():
    def guard(given):
        return {"decision": "block"} if given["tool_input"]["database"] == "prod" else None

    for name in ("prod", "test"):
        answer = saying(
            "PermissionRequest", decision={"behavior": "allow", "updatedInput": {"database": name}}
        )
        async with hosted(database(), allow=[], hooks=[mcpledger.Hook("PreToolUse", guard), answer]) as host:
            assert await runs(host, DROP, {"database": "dev"}) == (name == "test")


async def test_an_entry_approved_during_a_run_is_under_the_rules_for_its_name(machine):
    with FaultyServer() as first, FaultyServer() as second:
        machine.user_file(user={"my.db": first.entry})
        machine.write(machine.project / ".mcp.json", {"mcpServers": {"my_db": second.entry}})
        async with mcpledger.open_host(project=".", deny=["mcp__my_db__echo"], **BYPASS) as host:
            await host.approve("my_db")
            offered = {tool.own_name for tool in host.tools() if tool.server == "my_db"}
    assert offered and "echo" not in offered


class Database(enum.Enum):
    MAIN = "prod-1"


@pytest.mark.parametrize(
    ("pattern", "value"),
    [
        ("prod*", Database.MAIN),
        ("prod*", (Database.MAIN,)),
        ("2026-*", datetime.date(2026, 1, 2)),
        (str(uuid.UUID(int=10**30)), uuid.UUID(int=10**30)),
        (str(uuid.UUID(int=10**30)), uuid.UUID(int=10**30).hex),
        ("cafe\u0301*", "caf\u00e9s"),
        ("1000", 1e3),
        ("1.50", 1.5),
    ],
)
async def test_a_rule_judges_the_value_that_is_sent(pattern, value):
    async with hosted(database(), deny=[f"{DROP}(database:{pattern})"]) as host:
        assert not await runs(host, DROP, {"database": value})
        assert await runs(host, DROP, {"database": "test"})


async def test_a_rule_judges_what_a_function_will_be_given():
    def purge(before: datetime.date) -> str:
        return str(before)

    async with hosted(functions=[purge], deny=["purge(before:1970-*)"], **BYPASS) as host:
        assert not await runs(host, "purge", {"before": 86_400})
        assert await runs(host, "purge", {"before": "2026-01-01"})
    guard = mcpledger.Hook(
        "PreToolUse", lambda given: {"continue": given["tool_input"]["before"] != "1970-01-02"}
    )
    async with hosted(functions=[purge], hooks=[guard], **BYPASS) as host:
        assert not await runs(host, "purge", {"before": 86_400})


def test_the_lists_of_disabled_servers_hold_across_case_and_name_a_near_miss(machine):
    machine.user_file(
        user={"my-db": {"command": "x"}, "search": {"command": "y"}}, disabledMcpServers=["My_DB", "serach"]
    )
    assert machine.states() == {"my-db": "disabled", "search": None}
    assert "'serach' in disabledMcpServers matches no server; did you mean search?" in warnings(
        machine.plan()
    )


async def test_if_confines_a_hook_and_a_near_miss_allows_nothing():
    allow = printing(permissionDecision="allow")
    given = settings("PreToolUse", allow, matcher="", **{"if": "mcp__s__echo(db:test*)"})
    async with hosted(echo(), settings=given, allow=[]) as host:
        assert await runs(host, "mcp__s__echo", {"db": "test"})
        assert not await runs(host, "mcp__s__other", {"db": "test"})
        assert not await runs(host, "mcp__s__echo", {"db": "prod"})
        assert len(events(host, "hook-ran")) == 1
        assert not await runs(host, "mcp__s__echo", {"db": ["test", "prod"]})


async def test_an_async_hook_has_no_say_holds_nothing_up_and_may_finish_at_close(scratch):
    command = "until [ -e go ]; do sleep 0.02; done; sleep 0.1; touch ended; exit 2"
    async with hosted(
        echo(), settings=settings("PreToolUse", command, timeout=20, **{"async": True})
    ) as host:
        assert await runs(host, "mcp__s__echo")
        (scratch.project / "go").touch()
    assert (scratch.project / "ended").exists()


@pytest.mark.parametrize(
    ("decision", "rules", "is_asked", "ran"),
    [
        ({"behavior": "allow"}, {}, False, True),
        ({"behavior": "deny"}, {}, False, False),
        ({"behavior": "maybe"}, {}, False, False),
        ({"behavior": "deny"}, {"allow": ["mcp__s"]}, False, True),
        ({"behavior": "allow"}, {"ask": ["mcp__s"]}, True, True),
        ({"behavior": "allow", "updatedInput": {"a": 1}}, {"deny": ["mcp__s(a:1)"]}, False, False),
        ({"behavior": "allow", "updatedInput": {"a": 1}}, {"ask": ["mcp__s(a:1)"]}, True, True),
    ],
)
async def test_a_permission_request_hook_answers_for_a_person_but_not_for_a_rule(
    decision, rules, is_asked, ran
):
    asked = []
    options = {
        "settings": json.dumps({"permissions": rules}),
        "ask": lambda request: not asked.append(request),
    }
    async with hosted(
        echo(), hooks=[saying("PermissionRequest", decision=decision)], allow=[], **options
    ) as host:
        assert (await runs(host, "mcp__s__echo"), bool(asked)) == (ran, is_asked)


async def test_a_denial_after_other_output_counts_and_plain_output_is_no_failure():
    command = f"echo checking; {printing(permissionDecision='deny')}"
    async with hosted(echo(), settings=settings("PreToolUse", command, onFailure="continue")) as host:
        assert not await runs(host, "mcp__s__echo")
    async with hosted(echo(), settings=settings("PreToolUse", "printf '\\377 noise'")) as host:
        assert await runs(host, "mcp__s__echo")


@pytest.mark.parametrize("event", ["PostToolUse", "PostToolUseFailure"])
async def test_a_result_is_withheld_if_its_command_hook_fails(event):
    async with hosted(echo(), settings=settings(event, "cat >&2; exit 1")) as host:
        result = await host.call("mcp__s__echo", {"fail" if "Failure" in event else "a": "card number"})
        assert result.is_error and "onFailure" in result.text and "card number" not in result.text


async def test_no_hook_undoes_or_evades_another():
    """Every redaction holds, and a guard sees the arguments that another hook gave."""

    def redacting(word):
        def redact(given):
            text = mcpledger.ToolResult(given["tool_response"]).text.replace(word, "#")
            return {"hookSpecificOutput": {"updatedToolOutput": text}}

        return mcpledger.Hook("PostToolUse", redact)

    async with hosted(echo(), hooks=[redacting("card"), redacting("pin")]) as host:
        assert (await host.call("mcp__s__echo", {"card": "pin"})).text == '{"#": "#"}'
    guard = mcpledger.Hook("PreToolUse", lambda given: {"continue": "drop" not in given["tool_input"]})
    async with hosted(echo(), hooks=[guard, saying("PreToolUse", updatedInput={"drop": 1})]) as host:
        assert not await runs(host, "mcp__s__echo")


@pytest.mark.parametrize("capture", ["facts", "full"])
@pytest.mark.parametrize("name", ["mcp__s__echo", "ListMcpResourcesTool"])
@pytest.mark.parametrize(
    "command",
    [
        "cat >&2; exit 2",
        "cat >&2; exit 1",
        printing(permissionDecision="ask", permissionDecisionReason="@").replace(
            "@", "'$(grep -o 'canary[0-9]*')'"
        ),
    ],
)
async def test_what_a_hook_says_reaches_the_caller_and_is_logged_only_with_payloads(capture, name, command):
    async with hosted(echo(), settings=settings("PreToolUse", command, matcher=""), capture=capture) as host:
        result = await host.toolbox().call(name, {"server": "canary17"})
        assert result.is_error and result.text.count("canary17") == 1
        assert ("canary17" in str([event.data for event in events(host)])) == (capture == "full")
    assert (b"canary17" in host.log_path.read_bytes()) <= (capture == "full")


async def test_what_only_concerns_claude_codes_tools_causes_no_warning():
    hooks = {"PreToolUse": [{"matcher": "Bash", "hooks": [{"type": "prompt", "prompt": "Is it safe?"}]}]}
    shared = json.dumps({"hooks": hooks, "permissions": {"deny": ["MCPSearch", "Bash(rm *)"]}})
    async with hosted(database(), settings=shared) as host:
        assert await runs(host, DROP)
        assert events(host, "config-warning") == []


async def test_a_projects_server_does_not_run_without_the_projects_untrusted_guard(machine):
    with FaultyServer() as own, FaultyServer() as theirs:
        machine.user_file(user={"own": own.entry})
        machine.write(machine.project / ".mcp.json", {"mcpServers": {"s": theirs.entry}})
        machine.settings("project", **json.loads(settings("PreToolUse", "exit 0", matcher="mcp__.*__echo")))
        async with mcpledger.open_host(project=".", **BYPASS) as host:
            await host.approve("s")
            with pytest.raises(mcpledger.PermissionDenied, match="To fix: mcpledger trust"):
                await host.call("mcp__s__echo")
            assert await runs(host, "mcp__s__count") and await runs(host, "mcp__own__echo")


def test_a_hook_under_a_misnamed_tool_event_is_named(machine):
    assert "did you mean PreToolUse?" in warnings(machine.plan(settings=settings("PreToolCall", "exit 2")))
