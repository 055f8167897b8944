"""The wrappers' methods are made by functions, so only a type checker can say that they are typed."""

import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
from typing import assert_type

import mcpledger.aio
import mcpledger.sync
from mcpledger import Event, ServerStatus, ToolResult

async def main() -> None:
    async with mcpledger.aio.open_host(project=".") as host:
        assert_type(await host.call("tool", timeout=1), ToolResult)
        assert_type(host.status(), dict[str, ServerStatus])
        assert_type(await host.toolbox().call("tool"), ToolResult)
        assert_type(await anext(host.events(after=1)), Event)
        await host.call("tool", timeot=1)  # type: ignore[call-arg]
    with mcpledger.sync.open_host() as plain:
        assert_type(plain.call("tool"), ToolResult)
        assert_type(plain.toolbox(search=False).tasks(), list[str])
        assert_type(next(plain.events()), Event)
        plain.approve(7)  # type: ignore[arg-type]
"""


@pytest.mark.timeout(600)
def test_a_users_program_is_checked(interop_dir):
    """Right uses pass `mypy --strict`, and wrong ones are found: it also reports an ignore that is unused."""
    command = [sys.executable, "-m", "mypy", "--strict", "--cache-dir", interop_dir / "mypy", "-c", PROGRAM]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
