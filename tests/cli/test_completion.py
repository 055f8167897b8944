"""Tab offers the names of this project, and does nothing else."""

import json
import os
import subprocess
import sys

import pytest

from tests.cli.world import used_project


@pytest.fixture
def offered(command, monkeypatch):
    def ask(line):
        with monkeypatch.context() as shell:
            shell.setenv("_MCPLEDGER_COMPLETE", "complete_bash")
            shell.setenv("COMP_WORDS", f"mcpledger {line}")
            shell.setenv("COMP_CWORD", str(len(line.split(" "))))
            printed = command()
        assert printed.err == ""
        return printed.out.split()

    return ask


def test_names_come_from_the_files_and_the_log_and_no_server_starts(scratch, command, offered):
    with used_project(scratch, command) as server:
        before = server.pids, command("log").out
        assert offered("get d") == ["db", "docs"]
        assert offered("approve ") == ["all", "db", "docs", "github"]
        assert offered("call mcp__db") == ["mcp__db__drop", "mcp__db__query"]
        assert offered("call mcp__github__q") == ["mcp__github__query"], "the last run did not start it"
        assert offered("prompt mcp__g") == ["mcp__github__review"]
        assert {"db", "mcp__db__query"} <= set(offered("why "))
        assert offered("log --type reconn") == ["reconnecting"]
        assert len(offered("status --run ")) == 3
        command("export", "-o", "bug.jsonl")
        (scratch.project / ".mcp.json").unlink()
        assert offered("get d") == ["docs"]
        assert offered("replay bug.jsonl --server d") == ["db", "docs"]
        assert (server.pids, command("log").out) == before


def test_a_name_that_a_shell_would_obey_is_not_offered(scratch, offered):
    names = ("$(touch x)", "a;b", "a b", "*", "--yes", "it's", "a\nb", "plain-1.0")
    servers = {name: {"command": "run-it"} for name in names}
    (scratch.project / "more.json").write_text(json.dumps({"mcpServers": servers}))
    assert offered("get --mcp-config more.json ") == ["plain-1.0"]


def test_with_nothing_to_read_it_is_silent_and_writes_nothing(scratch, offered):
    (scratch.project / ".mcp.json").write_text("{")
    for line in ("get ", "call ", "why --mcp-config none.json ", "log --log .mcp.json --server "):
        assert offered(line) == []
    assert list(scratch.state.iterdir()) == []


@pytest.mark.slow
def test_bash_installs_it_and_completes(scratch, monkeypatch):
    monkeypatch.setenv("PATH", os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))
    (scratch.project / ".mcp.json").write_text('{"mcpServers": {"notes": {"command": "run-it"}}}')
    script = """
        mcpledger --install-completion >&2 && source ~/.bashrc
        COMP_WORDS=(mcpledger approve no) COMP_CWORD=2
        _mcpledger_completion mcpledger && echo "${COMPREPLY[@]}"
    """
    assert subprocess.check_output(["bash", "-c", script], text=True) == "notes\n"
