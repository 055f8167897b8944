"""The manual's examples run as they stand. Those of replay.md need a real server, so they are in interop."""

import re
import shutil
from pathlib import Path

import pytest

from mcpledger.replay.simulation.invariants import CHECKS
from tests.replay.manual import DOCS, blocks, run_pytest
from tests.replay.recordings import BUNDLES

pytestmark = pytest.mark.slow


def test_the_examples_of_testing_pass():
    shutil.copytree(BUNDLES, ".", dirs_exist_ok=True)
    for number, source in enumerate(blocks("testing.md", "python")):
        Path(f"test_{number}.py").write_text(source)
    assert run_pytest().splitlines()[-1].startswith("4 passed")


def test_every_check_is_listed():
    assert dict(re.findall(r"(?m)^\| `([a-z-]+)` \| (.*) \|$", (DOCS / "simulator.md").read_text())) == CHECKS
