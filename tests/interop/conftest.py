"""These tests need the programs that `make interop` installs. A missing one is a failure."""

import os
from pathlib import Path

import pytest

INTEROP_DIR = Path(os.environ.get("INTEROP_DIR") or Path(__file__).parents[2] / ".interop")


@pytest.fixture(autouse=True)
def interop_dir(scratch, monkeypatch):
    """Puts those programs on PATH."""
    folders = [*INTEROP_DIR.glob("*/bin"), INTEROP_DIR / "node_modules" / ".bin", os.environ["PATH"]]
    monkeypatch.setenv("PATH", os.pathsep.join(map(str, folders)))
    return INTEROP_DIR
