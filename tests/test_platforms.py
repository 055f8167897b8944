"""What differs between platforms is in one file. Its Windows branches run here only where they are pure."""

import re
import sys
from pathlib import Path

from mcpledger.actors import platforms

ROOT = Path(__file__).parents[1]


def test_no_other_file_asks_which_platform_this_is():
    folders = ("mcpledger", "actors", "events", "replay")  # store/ cannot import actors/, so it asks itself.
    files = {file.resolve() for folder in folders for file in (ROOT / folder).rglob("*.py")}
    files -= set((ROOT / "store").rglob("*.py"))
    asking = re.compile(r"\b(sys\.platform|os\.name|platform\.system)\b")
    assert [file.name for file in files if asking.search(file.read_text())] == ["platforms.py"]


def test_windows_finds_a_launcher_on_the_path_and_never_in_the_project(scratch, monkeypatch):
    """Beside `npx.cmd`, npm installs a shell script `npx`, which Windows cannot run."""
    for file in (scratch.project / "npx.cmd", scratch.home / "npx", scratch.home / "npx.cmd"):
        file.touch()
    monkeypatch.setenv("PATHEXT", ".EXE;.CMD")
    with monkeypatch.context() as windows:
        windows.setattr(sys, "platform", "win32")
        names = ("npx", "npx.cmd", str(scratch.home / "npx"), "uvx")
        found = [platforms.which(name, f';"{scratch.home}"') for name in names]
        assert platforms.variable({"PATH": "a"}, "Path") == "a"
    assert found == [str(scratch.home / "npx.cmd")] * 3 + [None]
    assert platforms.variable({"PATH": "a"}, "Path") is None
