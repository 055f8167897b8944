"""The saved decisions that a running host goes by, and those that it makes itself, such as pins."""

from functools import partial

import trio

from mcpledger.events.errors import LogUnavailable
from mcpledger.events.kinds import gates
from mcpledger.gates.choices import Choices
from mcpledger.gates.drift import for_run_log
from mcpledger.host.runtime import Runtime
from mcpledger.store.clock import off_loop
from mcpledger.store.decisions import stamped


class SavedDecisions:
    """The project's decisions as this host knows them."""

    def __init__(self, runtime: Runtime) -> None:
        self.current = runtime.plan.decisions
        self._runtime = runtime
        self._saving = trio.Lock()
        self._unsaved: Choices = []
        self._own: Choices = []  # Acted on already, and still to come back from the decisions file.

    def note(self, noticed: Choices) -> None:
        """Act at once on what the host itself has seen, and save it in the background."""
        noticed = [(server, stamped(decision)) for server, decision in noticed]
        for server, decision in noticed:
            self.current.apply(server, decision)
            self._runtime.observe(server, for_run_log(decision))
        self._unsaved += noticed
        if noticed and self._runtime.is_open:
            self._runtime.spawn(self.save)

    async def save(self) -> None:
        with trio.CancelScope(shield=True):
            async with self._saving:
                unsaved, self._unsaved = self._unsaved, []
                if not unsaved:
                    return
                self._own += unsaved
                try:
                    await off_loop(partial(self._runtime.plan.decision_log.append, *unsaved))
                except LogUnavailable as error:
                    self._own = [choice for choice in self._own if choice not in unsaved]
                    self._runtime.observe("", gates.ConfigWarning(f"{error}; pins last only for this run"))
                await self._runtime.journal.commit()

    def take(self, server: str, decision: gates.SavedDecision) -> bool:
        """Take in a decision that was read back. Returns whether the host has to act on it."""
        if (server, decision) in self._own:
            self._own.remove((server, decision))
            return False
        if isinstance(decision, gates.ToolDrifted):
            return False  # Each host reports what it sees for itself.
        self.current.apply(server, decision)
        if isinstance(decision, gates.ToolsPinned) and not decision.approved:
            return False
        if self._runtime.is_open and (not server or server in self._runtime.plan.servers):
            self._runtime.observe(server, for_run_log(decision))
        return True
