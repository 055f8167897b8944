"""The stand-in as a process, for a client to meet."""

import signal
import subprocess
import sys
from contextlib import contextmanager

from mcp import StdioServerParameters, stdio_client

STAND_IN = [sys.executable, "-m", "mcpledger", "stand-in"]


def over_stdio(*args, stderr=subprocess.DEVNULL):
    arguments = [*STAND_IN[1:], *map(str, args), "--stdio"]
    return stdio_client(StdioServerParameters(command=STAND_IN[0], args=arguments), stderr)


@contextmanager
def serving(*args, printed=None):
    """Yields its URL. Its stderr is appended to `printed`."""
    command, pipe = [*STAND_IN, *args, "--http"], subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.send_signal(signal.SIGINT)
            stderr = server.communicate(timeout=30)[1]
            assert "Traceback" not in stderr, stderr
            if printed is not None:
                printed.append(stderr)
