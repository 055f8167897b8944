"""The examples of the manual run as they stand."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mcpledger.replay.simulation.referee import CHECKS
from tests.replay.lives import BUNDLES, CRASH

pytestmark = pytest.mark.slow

DOCS = Path(__file__).parents[2] / "docs"


def examples(page):
    return re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def test_from_a_report_to_a_test(command):
    """The application's test fails with the bug in, and every other example passes."""
    shutil.copytree(BUNDLES, ".", dirs_exist_ok=True)
    command("export", "--last-failure", "-o", "bug.jsonl", "--log", CRASH)
    assert (
        "shrank to 8"
        in command("shrink", "bug.jsonl", "-o", "small.jsonl", "--pytest", "test_db_crash.py").stdout
    )
    (mended,) = examples("replay.md")
    Path("test_with_the_bug.py").write_text(mended.replace(".ServerUnavailable:", ".HostError:"))
    for number, source in enumerate([mended, *examples("testing.md")]):
        Path(f"test_{number}.py").write_text(source)
    options = ["-q", "-o", "trio_mode=true", "-p", "no:hypothesispytest"]
    done = subprocess.run([sys.executable, "-m", "pytest", *options], capture_output=True, text=True)
    assert "1 failed, 5 passed" in done.stdout, done.stdout
    assert "FAILED test_with_the_bug.py" in done.stdout


def test_every_check_is_listed():
    assert dict(re.findall(r"(?m)^\| `([a-z-]+)` \| (.*) \|$", (DOCS / "simulator.md").read_text())) == CHECKS
