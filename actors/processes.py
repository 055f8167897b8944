"""Starting and ending process trees. All that differs between platforms is here."""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import trio

if TYPE_CHECKING:
    import psutil  # It takes 20 ms to load, which a host with no process of its own is spared.

_START_SLACK_S = 2  # Start times count from the boot time, which is whole seconds and moves with the clock.


def find_program(command: str, env: Mapping[str, str], cwd: str | None) -> str | None:
    """Searches the child's PATH, not ours. On Windows this also finds `npx.cmd` for `npx`."""
    located = os.path.join(cwd or "", command) if os.path.dirname(command) else command
    found = shutil.which(located, path=search_path(env))
    return found and os.path.abspath(found)


def search_path(env: Mapping[str, str]) -> str:
    return env.get("PATH", os.defpath)


def own_group() -> dict[str, Any]:
    """Options for `Popen`. In a group of its own, a server does not get the terminal's Ctrl-C either."""
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    else:
        return {"start_new_session": True}


def start_time(pid: int) -> float:
    import psutil

    try:
        return psutil.Process(pid).create_time()
    except psutil.Error:
        return 0.0


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"the process exited with status {code}"
    try:
        return f"the process was killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"the process was killed by signal {-code}"


def write_at_once(pipe: Any, data: bytes) -> int:
    """As much as a Trio pipe takes without waiting. It saves a task switch on every call."""
    if sys.platform == "win32":
        return 0
    else:
        try:
            return os.write(pipe.fileno(), data)
        except OSError:
            return 0


async def read_some(pipe: Any, size: int) -> bytes:
    """As `receive_some`, less its first read, which seldom finds anything and costs a task switch."""
    if sys.platform == "win32":
        return bytes(await pipe.receive_some(size))
    else:
        while True:
            await trio.lowlevel.wait_readable(pipe)
            with suppress(BlockingIOError):
                return os.read(pipe.fileno(), size)


def widen(pipe: Any, size: int) -> None:
    """Linux can make a pipe larger, so that a large message takes fewer turns of both processes."""
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, size)


class Tree:
    """A server's process and all that it started, even after the process itself has gone."""

    def __init__(self, leader: int) -> None:
        self._leader = leader
        self._seen: list[psutil.Process] = []

    def members(self) -> "list[psutil.Process]":
        import psutil

        if sys.platform == "win32":
            with suppress(psutil.Error):
                leader = psutil.Process(self._leader)
                self._seen = list({*self._seen, leader, *leader.children(recursive=True)})
            return [process for process in self._seen if process.is_running()]
        else:
            try:
                os.killpg(self._leader, 0)
            except OSError:
                return []
            found = []
            for process in psutil.process_iter():
                # In a container with no init, orphans stay zombies for ever.
                with suppress(psutil.Error, OSError):
                    if os.getpgid(process.pid) == self._leader and process.status() != psutil.STATUS_ZOMBIE:
                        found.append(process)
            return found

    def stop(self, *, force: bool) -> None:
        if sys.platform == "win32":
            import psutil

            for process in self.members():
                with suppress(psutil.Error):
                    process.kill()
        else:
            with suppress(OSError):
                os.killpg(self._leader, signal.SIGKILL if force else signal.SIGTERM)


def is_running_since(pid: int, time: float) -> bool:
    """Whether the process that has this pid now had it then."""
    import psutil

    try:
        process = psutil.Process(pid)
        return process.create_time() <= time + _START_SLACK_S and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def survivors(leader: int, started: float, last_seen: float) -> list[int]:
    """The pids that are left of a tree which nobody has watched since `last_seen`.

    Pids are used again, so the tree must prove that it is the same. Its leader does that by its start time.
    Without a leader, one member must have started while the tree was watched: no number of a group with
    members is ever given out. A tree that holds this very process is not offered for ending.
    """
    if leader <= 1 or not started:
        return []
    starts = {member.pid: start_time(member.pid) for member in Tree(leader).members()}
    if leader in starts:
        is_same = abs(starts[leader] - started) <= _START_SLACK_S
    else:
        is_same = any(started - _START_SLACK_S <= at <= last_seen + _START_SLACK_S for at in starts.values())
    return sorted(starts) if is_same and os.getpid() not in starts else []
