"""Replay and the simulator give the same bytes in every process, hash seed and Python."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.replay.recordings import simulated_bundle

ROOT = Path(__file__).parents[2]
SETTINGS = [("3.11", "0"), ("3.11", "1"), ("3.12", "2"), ("3.13", "random")]
WITH_A_BUG = """
from mcpledger.cli.app import main
from mcpledger.replay.simulation.bugs import planted
with planted("resend-after-drop"):
    main()
"""


def outputs(interop_dir, *args, program=("-m", "mcpledger"), status=0):
    found = set()
    for version, hash_seed in SETTINGS:
        python = interop_dir / "pythons" / version / "bin" / "python"
        environment = os.environ | {"PYTHONHASHSEED": hash_seed, "PYTHONPATH": str(ROOT)}
        assert subprocess.check_output([python, "-V"], text=True).startswith(f"Python {version}.")
        done = subprocess.run([python, *program, *args], env=environment, capture_output=True)
        assert done.returncode == status, done.stdout + done.stderr
        found.add(done.stdout + b"".join(path.read_bytes() for path in Path().glob("simulation-*")))
    return found


@pytest.mark.timeout(600)
def test_replay_is_identical(interop_dir):
    """Decisions recorded here are made again, byte for byte, by each."""
    (output,) = outputs(interop_dir, "replay", simulated_bundle(range(40)), "--explain", "--json")
    assert output.count(b'"diverged": false') == output.count(b"\n") > 5_000


@pytest.mark.timeout(600)
def test_a_seed_means_the_same(interop_dir):
    """A seed from somebody else's machine fails in the same way, and shrinks to the same bundle."""
    (output,) = outputs(interop_dir, "simulate", program=("-c", WITH_A_BUG), status=1)
    assert b"mcpledger_bundle" in output
