"""Calls that may outlast a model's turn."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import trio

from mcpledger.host.call import Call
from mcpledger.tools.values import ToolResult, text_result

_LOOK_AGAIN_S = 1


@dataclass
class Task:
    """A call that runs in a task of its own."""

    call: Call
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    done: trio.Event = field(default_factory=trio.Event)
    result: ToolResult | None = None
    is_reported: bool = False

    async def run(self, work: Callable[[], Awaitable[ToolResult]]) -> None:
        try:
            with self.scope:
                self.result = await work()
        except Exception:
            self.result = text_result(
                f"The host failed. {self.call.name} may or may not have run.", is_error=True
            )
            raise
        finally:
            self.done.set()

    async def outlasts(self, seconds: float) -> bool:
        """Wait that long for its end. The time that a person takes to decide or answer does not count."""
        while seconds > 0 or self._awaits_person:
            step = min(seconds, _LOOK_AGAIN_S) if seconds > 0 else _LOOK_AGAIN_S
            began, was_asking = trio.current_time(), self._awaits_person
            with trio.move_on_after(step):
                await self.done.wait()
                return False
            if not (was_asking or self._awaits_person):
                seconds -= max(step, trio.current_time() - began)
        return not self.done.is_set()

    @property
    def outcome(self) -> ToolResult:
        ending = f"{self.call.name} was cancelled. It may have run in part or in whole."
        return self.result or text_result(ending, is_error=True)

    @property
    def _awaits_person(self) -> bool:
        return bool(self.call.open_questions)
