"""Runs the official conformance suite on the client beside this file."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

CLIENT = shlex.join([sys.executable, str(Path(__file__).with_name("client.py"))])


def listed_scenarios():
    """The revisions of each client scenario, by its name."""
    listing = subprocess.run(["conformance", "list", "--client"], capture_output=True, text=True, check=True)
    return {name: tags.split(",") for name, tags in re.findall(r"- (\S+) \[(.*)\]", listing.stdout)}


def run_scenario(scenario, revision=None):
    """Passes only with no failed check and no warning. Returns the checks."""
    command = ["conformance", "client", "--command", CLIENT, "--scenario", scenario, "-o", "results"]
    command += ["--spec-version", revision] if revision else []
    done = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stdout + done.stderr
    (report,) = Path("results").rglob("checks.json")
    checks = json.loads(report.read_text())
    assert [check for check in checks if check["status"] in ("FAILURE", "WARNING")] == []
    assert any(check["status"] == "SUCCESS" for check in checks)
    return checks
