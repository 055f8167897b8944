"""Commands in pipelines, and on terminals without colour."""

import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.cli.world import used_project

pytestmark = pytest.mark.slow

PROGRAM = [sys.executable, "-m", "mcpledger"]
# One for each way to print: Typer's help, a table, lines, JSON, CSV, bytes, and from inside a host.
PRINTING = [
    "--help",
    "list",
    "log",
    "status --json",
    "audit calls --csv",
    "export -o -",
    "call mcp__db__query",
]
COLOUR = re.compile(rb"\x1b\[(?:\d+;)*(?:[349]\d|10\d)(?:;\d+)*m")


def on_a_terminal(line, **variables):
    ours, theirs = pty.openpty()
    streams = {"stdin": subprocess.DEVNULL, "stdout": theirs, "stderr": theirs}
    shown = b""
    with subprocess.Popen([*PROGRAM, *line.split()], env=os.environ | variables, **streams):
        os.close(theirs)
        with suppress(OSError):
            while more := os.read(ours, 65_536):
                shown += more
    os.close(ours)
    return shown


def test_a_reader_that_has_gone_ends_a_command_quietly(scratch, command):
    """With the status that a shell gives for SIGPIPE: 1 would say that something was found to be bad."""
    reader, writer = os.pipe()
    os.close(reader)
    with used_project(scratch, command), open(writer) as closed:
        for line in PRINTING:
            done = subprocess.run([*PROGRAM, *line.split()], stdout=closed, stderr=subprocess.PIPE)
            assert (done.returncode, done.stderr) == (141, b""), line
        assert subprocess.run([*PROGRAM, "get", "none"], stdout=closed, stderr=closed).returncode == 141


def test_a_full_disk_is_an_error_and_a_closed_stream_is_none():
    def shell(redirection):
        line = ["sh", "-c", f'"$@" list --json {redirection}', "sh", *PROGRAM]
        done = subprocess.run(line, capture_output=True, text=True)
        return done.returncode, done.stderr

    assert shell(">/dev/full") == (2, "error: [Errno 28] No space left on device\n")
    assert shell("<&- >&-") == (0, "")


def test_no_color_leaves_no_colour(scratch, command):
    with used_project(scratch, command):
        for line in ("--help", "list --wrong", "list", "log", "get none"):
            assert COLOUR.search(on_a_terminal(line, TERM="xterm-256color")), line
            assert not COLOUR.search(on_a_terminal(line, TERM="xterm-256color", NO_COLOR="1")), line
