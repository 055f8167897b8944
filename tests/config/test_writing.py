"""Writes are atomic, and keep all that is not ours."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from mcpledger.config.editor import EditableScope
from mcpledger.config.json_file import update_file
from mcpledger.events.errors import ConfigError

ENTRY = {"command": "x"}


def add(machine, scope, name="new"):
    EditableScope(scope, machine.project, machine.locations).add(lambda present: {name: ENTRY})


def test_all_else_in_the_users_file_survives(machine):
    other = {"history": ["é", "cut \ud83d"], "big": 2**70}
    text = json.dumps({"theme": "dark", "projects": {"/other": other}, "cost": "N"}).replace('"N"', "1.10")
    path = machine.write(machine.root / "dotfiles" / "claude.json", text)
    path.chmod(0o640)
    machine.locations.user_file.symlink_to(path)
    add(machine, "local")
    projects = {"/other": other, str(machine.project): {"mcpServers": {"new": ENTRY}}}
    assert json.loads(path.read_bytes()) == {"theme": "dark", "projects": projects, "cost": 1.1}
    assert "1.10" in path.read_text()
    assert (machine.locations.user_file.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o640)
    assert (os.listdir(path.parent), os.listdir(machine.locations.user_dir)) == (
        ["claude.json"],
        [".claude.json"],
    )


@pytest.mark.parametrize("wrapper", ["mcpServers", "servers", None])
def test_a_file_keeps_its_servers_and_its_form(machine, wrapper):
    def saved(servers):
        text = json.dumps({wrapper: servers} if wrapper else servers, indent="\t") + "\n"
        return text.replace("\n", "\r\n").encode("utf-8-sig")

    machine.write(machine.mcp_json, saved({"old": ENTRY}))
    add(machine, "project")
    assert machine.mcp_json.read_bytes() == saved({"old": ENTRY, "new": ENTRY})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"mcpServers": {"a": ', "ends too early"),
        ("", "it is empty"),
        ('{"mcpServers": {} // mine\n}', "lose its comments"),
        ('{"a": 1, "a": 2}', "appears twice"),
        ('{"mcpServers": "x"}', "mcpServers is text"),
    ],
)
def test_a_file_that_would_lose_something_is_never_rewritten(machine, text, cause):
    path = machine.write(machine.locations.user_file, text)
    with pytest.raises(ConfigError, match=f"{cause}.*left as it is"):
        add(machine, "user")
    assert path.read_text() == text


def test_a_write_by_the_files_owner_meanwhile_is_kept(machine):
    path = machine.write(machine.locations.user_file, {"count": 1})

    def change(document):
        if document["count"] == 1:
            machine.write(path, {"count": 2})
        document["ours"] = True

    update_file(path, change, private=True)
    assert json.loads(path.read_text()) == {"count": 2, "ours": True}


def test_writers_take_turns_and_outlast_a_dead_ones_lock(machine):
    lock = machine.locations.user_dir / ".claude.json.lock"
    lock.mkdir(parents=True)
    os.utime(lock, (0, 0))
    add(machine, "user", "first")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: add(machine, "user", f"s{number}"), range(8)))
    assert len(machine.states()) == 9
    assert machine.locations.user_file.stat().st_mode & 0o777 == 0o600
