"""Retention and shipping. Both work in threads on connections of their own, so no call waits for them."""

import logging
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import trio

from mcpledger.actors.transports.channel import name_failure
from mcpledger.events.errors import HostError
from mcpledger.events.kinds.runs import UpkeepFailed, UpkeepResumed
from mcpledger.host.options import HostConfig
from mcpledger.host.runtime import Runtime
from mcpledger.store import retention
from mcpledger.store.clock import is_time_virtual, off_loop
from mcpledger.store.database import save_settings
from mcpledger.store.decisions import current_user
from mcpledger.store.shipper import Shipper

_RETENTION_EVERY_S = 3_600
_SEGMENT_AGE_MS = 86_400_000
_PATH_CHECK_EVERY_S = 1
_SHIP_EVERY_S = 1
_SHIP_RETRY_S = 5
_LAST_SHIPMENT_S = 2


class Maintenance:
    """Keeps the log within its bounds, and copies it to the fleet's."""

    def __init__(self, runtime: Runtime, config: HostConfig) -> None:
        self._runtime, self._config, self._path = runtime, config, runtime.journal.log.path
        self._shipper: Shipper | None = None
        self._shipping = threading.Lock()  # A thread that waits on the database can outlive the host.
        self._failing: set[str] = set()

    async def start(self) -> None:
        if self._config.log_bounds:
            await off_loop(partial(save_settings, self._path, **self._config.log_bounds))
        if self._config.ship is not None:
            self._shipper = Shipper(self._path, self._config.ship)
            await off_loop(self._shipper.announce)
            self._runtime.spawn(self._keep_shipping, self._shipper)
        if not self._runtime.environment.is_playback:  # Retention would go by the recording's age.
            self._runtime.spawn(self._keep_bounded)
        if not is_time_virtual():  # There, these checks would be most of the work.
            self._runtime.spawn(self._keep_following_path)

    async def ship_the_rest(self) -> None:
        """Ship once more, after the log has closed. What does not get through waits for the next host."""
        if self._shipper is not None:
            with trio.move_on_after(_LAST_SHIPMENT_S), suppress(Exception):
                await trio.to_thread.run_sync(self._ship, self._shipper, True, abandon_on_cancel=True)

    async def _keep_following_path(self) -> None:
        """An idle host must notice a rotation too: only it can move the WAL into the renamed file."""
        while True:
            await trio.sleep(_PATH_CHECK_EVERY_S)
            await self._runtime.journal.follow_path()

    async def _keep_bounded(self) -> None:
        journal = self._runtime.journal
        while True:
            segment_opened = journal.segment_opened
            with trio.CancelScope(shield=True):  # Even the shortest run takes one step, and finishes it.
                await journal.follow_path()
                await self._attempt("retention", lambda: off_loop(self._prune))
            with trio.move_on_after(_RETENTION_EVERY_S):
                await segment_opened.wait()
            if journal.clock.wall_ms() - journal.segment_time > _SEGMENT_AGE_MS:
                journal.end_segment()
                await journal.commit()

    def _prune(self) -> None:
        if retention.is_due(self._path):
            for pruned in retention.prune(self._path, current_user()):
                if pruned.unshipped:
                    logging.getLogger("mcpledger").warning("%s: %s", self._path, pruned.describe())
                if not self._runtime.is_open:
                    return

    async def _keep_shipping(self, shipper: Shipper) -> None:
        ship = partial(trio.to_thread.run_sync, self._ship, shipper, abandon_on_cancel=True)
        while True:
            await trio.sleep(_SHIP_EVERY_S if await self._attempt("shipping", ship) else _SHIP_RETRY_S)

    def _ship(self, shipper: Shipper, is_last: bool = False) -> None:
        with self._shipping:
            sum(shipper.ship())
            if is_last:
                shipper.close()

    async def _attempt(self, task: str, work: Callable[[], Awaitable[None]]) -> bool:
        """Return whether the work succeeded. Only a change between working and failing is logged."""
        try:
            await work()
        except Exception as error:  # Not even a bug may stop the task for good, or go unreported.
            if task not in self._failing:
                self._failing.add(task)
                cause = error.cause if isinstance(error, HostError) else name_failure(error)
                await self._runtime.record("", UpkeepFailed(task, self._runtime.loggable(cause)))
            return False
        if task in self._failing:
            self._failing.remove(task)
            await self._runtime.record("", UpkeepResumed(task))
        return True
