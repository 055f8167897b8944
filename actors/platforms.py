"""Everything that differs between Linux, macOS and Windows. `make lint` type-checks it for each.

Locks and the usual folders are left to filelock and platformdirs.
"""

import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import psutil  # Imported when first needed, because it takes 20 ms to load.

if sys.platform == "win32":
    MANAGED_FOLDER = Path(r"C:\Program Files\ClaudeCode")
    HOME_VARIABLE = "USERPROFILE"
    ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGBREAK)
else:
    MANAGED_FOLDER = Path(
        "/Library/Application Support/ClaudeCode" if sys.platform == "darwin" else "/etc/claude-code"
    )
    HOME_VARIABLE = "HOME"
    ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

FORK: Callable[[], int] | None = getattr(os, "fork", None)  # Windows has none.

# The kernel then notices a peer that vanished while a stream was quiet. macOS has its own name for the first.
_IDLE = "TCP_KEEPALIVE" if sys.platform == "darwin" else "TCP_KEEPIDLE"
KEEPALIVE = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), value)
    for name, value in ((_IDLE, 60), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 3))
    if hasattr(socket, name)
]

# The server's input closes at the same moment as the watchdog's, so these are the steps of a normal close.
_WATCHDOG = 'read _; sleep "$2"; kill -s TERM -- "-$1" || exit; sleep "$2"; kill -s KILL -- "-$1"'
_WATCHDOG_PIPES = weakref.WeakSet[Any]()


def variable(environment: Mapping[str, str], name: str) -> str | None:
    """Look up an environment variable. Windows ignores case, and `os.environ` has capitals there."""
    if sys.platform == "win32":
        return environment.get(name, environment.get(name.upper()))
    else:
        return environment.get(name)


def keep_owner(path: str, old: os.stat_result) -> None:
    """Give a rewritten file its former owner, which matters under sudo."""
    if sys.platform != "win32":
        with suppress(PermissionError):
            os.chown(path, old.st_uid, old.st_gid)


def which(command: str, search_path: str) -> str | None:
    """Find a program. On Windows, find `npx.cmd` for `npx`, and skip the untrusted current folder."""
    if sys.platform == "win32":
        endings = [
            ending.lower() for ending in os.environ.get("PATHEXT", ".com;.exe;.bat;.cmd").split(";") if ending
        ]
        names = (
            [command]
            if command.lower().endswith(tuple(endings))
            else [command + ending for ending in endings]
        )
        folders = [""] if os.path.dirname(command) else filter(None, search_path.split(";"))
        files = (os.path.join(folder.strip('"'), name) for folder in folders for name in names)
        return next(filter(os.path.isfile, files), None)
    else:
        return shutil.which(command, path=search_path)


def own_group() -> dict[str, Any]:
    """Return `Popen` options for a new process group, which the terminal's Ctrl-C does not reach."""
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    else:
        return {"start_new_session": True}


def write_at_once(pipe: Any, data: bytes) -> int:
    """Write as much as a Trio pipe takes without waiting, so last messages leave before a close."""
    if sys.platform == "win32":
        return 0
    else:
        try:
            return os.write(pipe.fileno(), data)
        except OSError:
            return 0


class Watchdog:
    """Ends a server's process group if this process dies without having closed its host.

    That happens on SIGKILL, on a crash, and on SIGTERM in a program with no handler for it. A library must
    leave signal handlers alone, so a shell waits on a pipe that the kernel closes when this process is gone.
    It does nothing on Windows, or in a container image without a shell.
    """

    def __init__(self, leader: int, grace_s: float) -> None:
        self._shell: subprocess.Popen[bytes] | None = None
        if sys.platform != "win32":
            with suppress(OSError):
                self._shell = subprocess.Popen(
                    ["/bin/sh", "-c", _WATCHDOG, "mcpledger-watchdog", str(leader), str(math.ceil(grace_s))],
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    cwd="/",
                    env={"PATH": f"{os.defpath}:{os.environ.get('PATH', '/')}"},
                    start_new_session=True,
                )
                _WATCHDOG_PIPES.add(self._shell.stdin)

    def close(self) -> None:
        """Stop watching, once the group has ended."""
        if self._shell is not None:
            with self._shell:
                self._shell.kill()


def _close_watchdog_pipes() -> None:
    for pipe in list(_WATCHDOG_PIPES):
        pipe.close()


if sys.platform != "win32":
    # A forked worker that kept a copy of a pipe would hide its parent's death.
    os.register_at_fork(after_in_child=_close_watchdog_pipes)


class Tree:
    """A server's process and its descendants, even after the process itself has gone."""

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
