"""Notices the decisions and sign-ins of other processes."""

import threading

import trio

from mcpledger.events.errors import LogUnavailable
from mcpledger.events.kinds.gates import ConfigWarning
from mcpledger.host.approvals import Approvals
from mcpledger.host.auth import Auth
from mcpledger.host.runtime import Runtime

_POLL_S = 0.2


async def watch(runtime: Runtime, approvals: Approvals, auth: Auth) -> None:
    """Polls in a thread and on real time, so that it neither wakes the loop nor spins a virtual clock."""
    log, has_stopped = runtime.plan.decision_log, threading.Event()
    seen: tuple[int, object] = runtime.plan.decisions.position, None

    def next_change() -> tuple[int, object]:
        while (now := (log.size(), auth.poll())) == seen and not has_stopped.wait(_POLL_S):
            pass
        return now

    limiter = trio.CapacityLimiter(1)
    try:
        while True:
            seen = await trio.to_thread.run_sync(next_change, abandon_on_cancel=True, limiter=limiter)
            auth.follow_polled_changes()
            try:
                await approvals.catch_up()
            except LogUnavailable as error:
                await runtime.record("", ConfigWarning(str(error)))
    finally:
        has_stopped.set()
