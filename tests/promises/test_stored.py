"""What a release stored opens, whole, in every later one. The files in `format-1` are never changed.

They come from one project: `db` was approved, `unwanted` declined and `off` disabled. Then one call was
answered, one denied, and one met a crash. The keys in `state` protect nothing but this fixture.
"""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

import mcpledger
from mcpledger.actors.auth.vault import Vault
from mcpledger.events.redaction import Digester
from mcpledger.testing import Recording

STORED = Path(__file__).with_name("format-1")
CALLS = [("echo", "answered"), ("sleep", "denied"), ("count", "unknown")]


@pytest.fixture(autouse=True)
def copies(scratch):
    shutil.copytree(STORED / "state", scratch.state, dirs_exist_ok=True)
    shutil.copy(STORED / "log.db", scratch.project)


def lines(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.unreplayable
async def test_the_log_verifies_reads_and_takes_a_new_run(cli):
    async with mcpledger.open_host(servers={}, log="log.db"):
        pass
    assert json.loads(cli("verify", "--json", "--log", "log.db").stdout)["ok"] is True
    events = lines(cli("log", "--json", "--log", "log.db"))
    assert [(event["name"], event["outcome"]) for event in events if event["type"] == "call-ended"] == CALLS
    counts = Counter(event["type"] for event in events)
    assert (counts["run-started"], counts["configured"], counts["connected"], counts["failed"]) == (
        5,
        12,
        3,
        1,
    )
    at = next(event["seq"] for event in events if event["type"] == "call-ended")
    assert len(json.loads(cli("tools", "--json", "--at", at, "--log", "log.db").stdout)) == 4


def test_the_bundle_replays_its_crash():
    recording = Recording(STORED / "bundle.jsonl")
    recording.check()
    assert "exited with status 3" in recording.status()["db"].reason


async def test_the_decisions_still_hold(scratch):
    decisions = mcpledger.Locations.from_environment().decisions(scratch.project)
    decisions.parent.mkdir()
    shutil.copy(STORED / "decisions.jsonl", decisions)
    shutil.copy(STORED / "mcp.json", scratch.project / ".mcp.json")
    async with mcpledger.open_host(project=".", connect=False) as host:
        states = {name: status.state for name, status in host.status().items()}
    assert states == {"db": "idle", "off": "disabled", "unwanted": "declined"}


async def test_the_encrypted_store_opens(scratch):
    assert await Vault(scratch.state).secret("https://mcp.example.com/mcp", "shop") == "a-client-secret"


def test_a_secret_keeps_its_fingerprint():
    fingerprint = Digester((STORED / "state" / "digest.key").read_bytes()).fingerprint("s3cret-of-the-db")
    assert fingerprint in (STORED / "bundle.jsonl").read_text()
