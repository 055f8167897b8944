"""The real host on a recording's servers, for the embedder's own calls."""

from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

import trio

from mcpledger.actors.machine.diagnosis import INTERNAL_ERROR
from mcpledger.actors.services import Refusal, ServerRequest
from mcpledger.events import inputs
from mcpledger.events.errors import LogUnavailable
from mcpledger.host.host import Host
from mcpledger.host.options import HostOptions
from mcpledger.replay.script.moves import Script
from mcpledger.replay.standin.player import Player
from mcpledger.replay.standin.recorded import part_of
from mcpledger.testing.played import PlayedEnvironment, in_scratch, with_limits


class RecordedServers(PlayedEnvironment):
    """Plays each script's server, and answers its requests as recorded where the embedder does not."""

    def __init__(self, scripts: Sequence[Script]) -> None:
        players, entries, epochs = {}, {}, []
        self._answers: dict[str, deque[tuple[int, inputs.CallbackReturned]]] = {}
        for script in scripts:
            for move in script.moves:
                if isinstance(move.input, inputs.Configure):
                    part = part_of(script, by_clock=True)
                    players[script.server], entries[script.server] = Player(part, by_clock=True), move.input
                    self._answers[script.server] = deque(part.answers)
                    epochs.append(move.time)
                    break
        if not entries:
            raise LogUnavailable("the recording holds no server")
        super().__init__(players, entries, min(epochs))

    async def answer(self, request: ServerRequest) -> dict[str, Any]:
        answers = self._answers[request.server]
        delay_ms, recorded = answers.popleft() if answers else (0, inputs.CallbackReturned(0))
        await trio.sleep(delay_ms / 1000)
        if recorded.failure:
            raise Refusal(recorded.code or INTERNAL_ERROR, recorded.failure)
        return {"action": recorded.actions[0]} if recorded.actions else {}


@asynccontextmanager
async def replayed(scripts: Sequence[Script], options: HostOptions) -> AsyncIterator[Host]:
    servers = RecordedServers(scripts)
    async with in_scratch(servers.options(with_limits(options, scripts[-1].limits)), servers) as host:
        yield host
