"""A run is live while its process holds a file lock, which the system releases however the process ends."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from mcpledger.store.files import make_private_folder

if TYPE_CHECKING:
    from filelock import BaseFileLock

_TURN_WAIT_S = 1


class Presence:
    def __init__(self, log: Path) -> None:
        self._folder = log.with_name(f"{log.name}-live")
        self._held: BaseFileLock | None = None

    def announce(self, run: str) -> None:
        make_private_folder(self._folder)
        self._held = _lock(self._marker(run))
        self._held.acquire()

    def withdraw(self) -> None:
        if self._held is not None:
            self._held.release()
            with suppress(OSError):
                Path(self._held.lock_file).unlink()

    def announced(self) -> list[str]:
        """Runs that are live, or that ended without saying so."""
        return sorted(path.stem for path in self._folder.glob("*.run"))

    def announced_at(self, run: str) -> float:
        return self._marker(run).stat().st_mtime

    def is_live(self, run: str) -> bool:
        if not self._marker(run).exists():
            return False
        try:
            # Readers take turns, or one that holds the lock for this same test would pass for its host.
            with (
                _lock(self._folder / "testing").acquire(timeout=_TURN_WAIT_S, poll_interval=0.001),
                _lock(self._marker(run)).acquire(timeout=0),
            ):
                return False
        except TimeoutError:
            return True
        except OSError:
            return False

    def forget(self, run: str) -> None:
        self._marker(run).unlink(missing_ok=True)

    @contextmanager
    def lock_for_creating(self, timeout: float) -> Iterator[Path]:
        """Yields a path at which the holder can prepare the log."""
        make_private_folder(self._folder)
        with _lock(self._folder / "creating").acquire(timeout=timeout, poll_interval=0.005):
            yield self._folder / "draft"

    def _marker(self, run: str) -> Path:
        return self._folder / f"{Path(run).name}.run"


def _lock(path: Path) -> "BaseFileLock":
    from filelock import FileLock  # It imports asyncio, which a reader of ended runs can do without.

    return FileLock(path, mode=0o600, thread_local=False)
