"""A recorded run through the real actors, log and host."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import trio

from mcpledger.actors.facts import object_at
from mcpledger.actors.services import Question
from mcpledger.events import inputs
from mcpledger.events.errors import HostError, LogUnavailable
from mcpledger.host.assembly import HostOptions
from mcpledger.host.calling import Invocation, Request
from mcpledger.replay.peers.messages import PLACEHOLDER, parse
from mcpledger.replay.peers.part import part_of
from mcpledger.replay.peers.player import Player
from mcpledger.replay.script import Move, Script
from mcpledger.testing.played import PlayedHost

_COMMANDS = (
    inputs.Start,
    inputs.Reconnect,
    inputs.Refresh,
    inputs.Subscribe,
    inputs.AccountChanged,
    inputs.Fault,
)


class ReplayedHost(PlayedHost):
    """A `Host` whose servers do what those of a recording did. `Recording.host` makes one."""

    def __init__(self, options: HostOptions, scripts: Iterable[Script]) -> None:
        self._scripts = {script.server: script for script in scripts if any(_entries(script))}
        if not self._scripts:
            raise LogUnavailable("the recording holds no server")
        firsts = {name: next(_entries(script)) for name, script in self._scripts.items()}
        self._firsts, start = firsts, min(firsts.values(), key=lambda move: move.mono)
        self._began = start.mono
        parts = {name: part_of(script, by_clock=True) for name, script in self._scripts.items()}
        self._answers = {name: deque(part.answers) for name, part in parts.items()}
        limits = next(iter(self._scripts.values())).limits
        recorded = {name: getattr(limits, name) for name in limits.__struct_fields__}
        super().__init__(
            {**options, "limits": recorded | dict(options.get("limits", {}))},
            {name: Player(part, by_clock=True) for name, part in parts.items()},
            {name: move.input for name, move in firsts.items() if isinstance(move.input, inputs.Configure)},
            start.time,
        )

    async def play(self) -> None:
        """Make the recorded calls and give the recorded commands, each at its time, until the recording ends.

        Without this, the servers meet only your own calls.
        """
        moves = [(name, move) for name, script in self._scripts.items() for move in script.moves]
        calls: dict[int, trio.CancelScope] = {}
        async with trio.open_nursery() as nursery:
            for server, move in sorted(moves, key=lambda pair: pair[1].mono):
                await trio.sleep(max(0, move.mono - self._began - self._agenda.time()) / 1000)
                given = move.input
                self._epoch_ms = max(self._epoch_ms, move.time - move.mono + self._began)
                if not isinstance(given, inputs.AttemptInput | inputs.Observed | inputs.Authorized):
                    await self._catch_breath()
                if isinstance(given, inputs.Call):
                    calls[given.call] = trio.CancelScope()
                    nursery.start_soon(self._repeat, server, given, move.payload, calls[given.call])
                elif isinstance(given, inputs.Cancel) and given.call in calls:
                    calls.pop(given.call).cancel()
                elif isinstance(given, inputs.Configure) and move is not self._firsts[server]:
                    self._entries[server] = given
                    self._post(server, given)
                elif isinstance(given, _COMMANDS) or (isinstance(given, inputs.Stop) and given.removed):
                    self._post(server, given)
            await self._catch_breath()
            nursery.cancel_scope.cancel()

    async def _catch_breath(self) -> None:
        """What the recording has before a command, in the same millisecond, comes before it here too."""
        await trio.sleep(1e-6)

    async def _repeat(
        self, server: str, call: inputs.Call, payload: str | None, scope: trio.CancelScope
    ) -> None:
        params = parse(payload) or {"uri" if call.method == "resources/read" else "name": call.name}
        timeout = None if call.timeout_ms is None else call.timeout_ms / 1000
        invocation = Invocation(call.name, object_at(params, "arguments"), timeout)
        with scope, suppress(HostError):
            await self._request(
                Request(server, call.method, call.name, params, invocation, call.verdict, call.definition)
            )

    async def _answer(self, question: Question) -> dict[str, Any]:
        """By the embedder's callback if there is one, and else as recorded, after as long."""
        if question.method.partition("/")[0] in self._offers():
            return await super()._answer(question)
        answers = self._answers[question.server]
        delay_ms, recorded = answers.popleft() if answers else (0, inputs.Consulted(0))
        await trio.sleep(delay_ms / 1000)
        if recorded.failure:
            raise RuntimeError(PLACEHOLDER)
        return {"action": recorded.actions[0]} if recorded.actions else {}


def _entries(script: Script) -> Iterator[Move]:
    return (move for move in script.moves if isinstance(move.input, inputs.Configure))
