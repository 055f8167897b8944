"""Retention and shipping. Both work in threads on connections of their own, so no call waits for them."""

import logging
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import trio

from mcpledger.config.documents import storable
from mcpledger.events.errors import ConfigError, HostError, LogUnavailable
from mcpledger.events.kinds.runs import UpkeepFailed, UpkeepResumed
from mcpledger.host.options import HostOptions
from mcpledger.host.tracing import Tracing
from mcpledger.store import retention
from mcpledger.store.clock import off_loop
from mcpledger.store.database import save_settings
from mcpledger.store.decisions import current_user
from mcpledger.store.postgres import check_url
from mcpledger.store.shipper import Shipper

_RETENTION_EVERY_S = 3_600
_SEGMENT_AGE_MS = 86_400_000
_SHIP_EVERY_S = 1
_SHIP_RETRY_S = 5
_LAST_SHIPMENT_S = 2


class Upkeep(Tracing):
    def __init__(self, options: HostOptions) -> None:
        super().__init__(options)
        bounds = {"max_bytes": options.get("log_max_bytes"), "max_age": options.get("log_max_age")}
        self._log_bounds = {
            name: _positive(f"log_{name}", value) for name, value in bounds.items() if value is not None
        }
        self._fleet_url = options.get("ship")
        if self._fleet_url is not None:
            check_url(self._fleet_url)
        self._shipper: Shipper | None = None
        self._shipper_turn = threading.Lock()  # A thread that waits on the database can outlive the host.
        self._broken_upkeep: set[str] = set()

    async def _start(self) -> None:
        if self._log_bounds:
            await off_loop(partial(save_settings, self.log_path, **self._log_bounds))
        if self._fleet_url is not None:
            self._shipper = Shipper(self.log_path, self._fleet_url)
            await off_loop(self._shipper.announce)
            self._spawn(self._keep_shipping, self._shipper)
        self._spawn(self._keep_bounded)
        await super()._start()

    async def _close(self) -> None:
        await super()._close()
        if self._shipper is not None:
            # The run's end is in the log only now. What does not get through waits there for the next host.
            with trio.move_on_after(_LAST_SHIPMENT_S, shield=True), suppress(HostError):
                await trio.to_thread.run_sync(self._ship_last, self._shipper, abandon_on_cancel=True)

    async def _keep_bounded(self) -> None:
        journal = self._journal
        while True:
            segment_opened = journal.segment_opened
            with trio.CancelScope(shield=True):  # Even the shortest run takes one step, and finishes it.
                await self._tend("retention", lambda: off_loop(self._prune))
            with trio.move_on_after(_RETENTION_EVERY_S):
                await segment_opened.wait()
            if journal.clock.wall_ms() - journal.segment_time > _SEGMENT_AGE_MS:
                journal.end_segment()
                await journal.commit()

    def _prune(self) -> None:
        if retention.is_due(self.log_path):
            for pruned in retention.prune(self.log_path, current_user()):
                if pruned.unshipped:
                    logging.getLogger("mcpledger").warning("%s: %s", self.log_path, pruned.describe())
                if not self._is_open:
                    return

    async def _keep_shipping(self, shipper: Shipper) -> None:
        ship = partial(trio.to_thread.run_sync, self._ship, shipper, abandon_on_cancel=True)
        while True:
            await trio.sleep(_SHIP_EVERY_S if await self._tend("shipping", ship) else _SHIP_RETRY_S)

    def _ship(self, shipper: Shipper) -> None:
        with self._shipper_turn:
            sum(shipper.ship())

    def _ship_last(self, shipper: Shipper) -> None:
        with self._shipper_turn:
            sum(shipper.ship())
            shipper.close()

    async def _tend(self, task: str, work: Callable[[], Awaitable[None]]) -> bool:
        """Only a change between working and failing goes on record."""
        try:
            await work()
        except (LogUnavailable, ConfigError) as error:
            if task not in self._broken_upkeep:
                self._broken_upkeep.add(task)
                await self._record("", UpkeepFailed(task, storable(error.cause)))
            return False
        if task in self._broken_upkeep:
            self._broken_upkeep.remove(task)
            await self._record("", UpkeepResumed(task))
        return True


def _positive(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise ConfigError(f"{name} must be a number above 0, or math.inf for no bound")
    return value
