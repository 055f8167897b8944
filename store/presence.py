"""A run is live while its process holds a file lock, which the system releases however the process ends."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from mcpledger.store.files import file_lock, live_folder, make_private_folder

if TYPE_CHECKING:
    from filelock import BaseFileLock

_PROBE_WAIT_S = 1


class Presence:
    """The marker files of one log's runs."""

    def __init__(self, log: Path) -> None:
        self._folder = live_folder(log)
        self._held: BaseFileLock | None = None

    def announce(self, run: str) -> None:
        """Mark this run as live, in place of any that this object marked before."""
        self.withdraw()
        make_private_folder(self._folder)
        self._held = file_lock(self._marker(run))
        self._held.acquire()

    def withdraw(self) -> None:
        held, self._held = self._held, None
        if held is not None and held.is_locked:  # In a forked child it is not, and the run is the parent's.
            held.release()
            with suppress(OSError):
                Path(held.lock_file).unlink()

    def announced(self) -> list[str]:
        """Runs that are live, or that ended without closing."""
        return sorted(path.stem for path in self._folder.glob("*.run"))

    def is_announced(self, run: str) -> bool:
        return self._marker(run).exists()

    def announced_at(self, run: str) -> float:
        return self._marker(run).stat().st_mtime

    def is_live(self, run: str) -> bool:
        if not self.is_announced(run):
            return False
        try:
            # Readers probe one at a time, or one that holds the lock for its probe would pass for the host.
            with (
                file_lock(self._folder / "testing").acquire(timeout=_PROBE_WAIT_S, poll_interval=0.001),
                file_lock(self._marker(run)).acquire(timeout=0),
            ):
                return False
        except TimeoutError:
            return True
        except OSError:
            return False

    def forget(self, run: str) -> None:
        self._marker(run).unlink(missing_ok=True)

    def _marker(self, run: str) -> Path:
        return self._folder / f"{Path(run).name}.run"
