"""A recorded run once more through the real actors, log and host, input by input.

What an actor would time for itself, and what the edge would make of a message, comes from the recording. Left
to themselves, inputs of one millisecond would come in another order, and that changes decisions.
"""

import contextvars
import math
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, closing
from typing import Any, NoReturn, cast

import msgspec
import trio
import trio.testing
from msgspec.structs import replace

from mcpledger.actors import machine
from mcpledger.actors.actor import Actor
from mcpledger.actors.codec.listings import SHAPES
from mcpledger.actors.edge import Received
from mcpledger.actors.endpoint import Endpoint
from mcpledger.actors.machine.state import State
from mcpledger.actors.services import Caller, ServerRequest
from mcpledger.actors.transports.base import Credentials, Outgoing, Transport, Wiring
from mcpledger.events import effects, inputs
from mcpledger.events.errors import LogUnavailable
from mcpledger.events.kinds import Event, runs
from mcpledger.events.kinds.lifecycle import ProcessStarted
from mcpledger.events.limits import Limits
from mcpledger.events.records import Record, UnknownEvent, encode
from mcpledger.events.specs import ServerSpec, Wire
from mcpledger.host.assembly import Host
from mcpledger.host.options import HostOptions
from mcpledger.replay import describe
from mcpledger.replay.bundle import pages_named
from mcpledger.replay.replayer import Divergence
from mcpledger.replay.script.from_log import restored
from mcpledger.replay.standin.messages import MessageTranslator, parse
from mcpledger.store.base import Log, Row
from mcpledger.store.clock import RunClock
from mcpledger.testing.played import in_scratch, with_limits

_SELF_TIMED = (inputs.Tick, inputs.Begin, inputs.Refresh, inputs.CallbackReturned, inputs.Authorized)
_SETTING_UP = (inputs.Checkpoint, inputs.Observed, inputs.Configure)


class _RecordedClock(RunClock):
    def __init__(self, record: Record) -> None:
        self.record = record

    def wall_ms(self) -> int:
        return self.record.time

    def mono_ms(self) -> int:
        return self.record.mono

    def deadline(self, mono_ms: int) -> float:
        return math.inf


class _ScriptedTransport(Transport):
    """Keeps what the answers to the actor's requests must repeat."""

    def __init__(self, wiring: Wiring, conversation: MessageTranslator) -> None:
        super().__init__(wiring)
        self.conversation = conversation

    async def run(self) -> None:
        await trio.sleep_forever()

    def send(self, outgoing: Outgoing) -> None:
        if outgoing.exchange is not None:
            self.conversation.hear(outgoing.exchange, msgspec.json.decode(outgoing.body))


class _PromptedActor(Actor):
    def post(self, given: inputs.Input, payload: Any = None) -> None:
        if not isinstance(given, _SELF_TIMED):
            super().post(given, payload)

    def prompt(self, given: inputs.Input, recorded: str | None) -> None:
        payload: Any = None
        if isinstance(given, inputs.Configure):
            payload = Endpoint()
        elif isinstance(given, inputs.Call):
            payload = self._expect(given, recorded)
        elif isinstance(given, inputs.Opened):
            given = replace(given, pid=0, started=0)  # By now that is some other process's.
        elif isinstance(given, inputs.Reply | inputs.Notified | inputs.Asked):
            payload = self._received(given, recorded)
        self._stock_edges(given)
        super().post(given, payload)

    async def become(self, saved: machine.Machine) -> None:
        """With the connections and the callers that the saved machine counts on."""
        self._perform([effects.Close(attempt) for attempt in self.performer.connections])
        await self.performer.wait_closed()
        for name in State.__struct_fields__:
            setattr(self.machine, name, getattr(saved, name))
        self.machine.remember(saved.known)
        for link in filter(None, [*saved.draining.values(), saved.link]):
            self._perform([effects.Open(link.attempt, link.wire)] if link.phase != "queued" else [])
            self.performer._kept |= dict.fromkeys(link.reads, b"{}")
        for call in saved.calls.values():
            self._expect(call.asked, None)

    def _perform(self, decided: list[effects.Effect]) -> None:
        self.performer.perform([(inputs.Observed(), decided, None)])

    def _expect(self, call: inputs.Call, recorded: str | None) -> Caller:
        params = parse(recorded) or {"uri" if call.method == "resources/read" else "name": call.name}
        caller = self._services.callers[call.call] = Caller(call.name, encode(params), {})
        return caller

    def _received(self, given: inputs.AttemptInput, recorded: str | None) -> Received | None:
        connection = self.performer.connections.get(given.attempt)
        if connection is None or not isinstance(connection.transport, _ScriptedTransport):
            return None
        data = connection.transport.conversation.render(given, recorded)
        return Received(parse(data) or {}, data) if data else None

    def _stock_edges(self, given: inputs.Input) -> None:
        """With what they would have kept of the messages for the host's next words."""
        for attempt, connection in self.performer.connections.items():
            link, edge = self.machine.link_of(attempt), connection.edge
            asked = [given.question] if isinstance(given, inputs.Asked) else []
            edge.question_ids = {number: number for number in (*asked, *(link.questions if link else ()))}
            edge.cursors = dict.fromkeys(SHAPES, "recorded")


class RelivedHost(Host):
    """It closes by itself when the recording ends."""

    def __init__(self, options: HostOptions, log: Log, run: str) -> None:
        first = next(log.rows(run)).record()
        opened = first.events[0] if first.events else None
        if not isinstance(opened, runs.SegmentOpened):
            raise LogUnavailable(f"run {run} is damaged: it does not begin with a checkpoint")
        super().__init__(
            with_limits({**options, "servers": {}}, msgspec.convert(opened.header.limits, Limits))
        )
        self._recording, self._recorded_run = log, run
        self._recorded_clock = _RecordedClock(first)
        self._decided: list[Event] = []
        self._playing: trio.CancelScope | None = None
        self._is_set_up, self._is_over = trio.Event(), trio.Event()
        self._problem: Exception | None = None

    async def _start(self) -> None:
        await super()._start()
        self._journal.observers.append(self._note_decision)
        self._playing = trio.CancelScope()
        # Not in the host's own nursery, since it closes the host.
        trio.lowlevel.spawn_system_task(self._play, self._playing, context=contextvars.copy_context())
        await self._is_set_up.wait()

    async def _close(self) -> None:
        if self._playing is None:
            await super()._close()
            return
        self._playing.cancel()
        with trio.CancelScope(shield=True):
            await self._is_over.wait()

    async def _wait_for_the_end(self) -> None:
        await self._is_over.wait()
        if self._problem is not None:
            raise self._problem

    async def _play(self, scope: trio.CancelScope) -> None:
        start = trio.current_time() - self._recorded_clock.mono_ms() / 1000
        try:
            with scope:
                for number, row in enumerate(self._recording.rows(self._recorded_run)):
                    record = row.record()
                    if not isinstance(record.input, _SETTING_UP):
                        self._is_set_up.set()
                    await trio.testing.wait_all_tasks_blocked()  # Whoever watches sees every step.
                    await trio.sleep_until(start + record.mono / 1000)
                    await self._repeat(row, record, is_first=not number)
        except Exception as problem:
            self._problem = problem
        finally:
            self._is_set_up.set()
            try:
                await super()._close()
            finally:
                self._is_over.set()

    async def _repeat(self, row: Row, record: Record, is_first: bool) -> None:
        given, opened = record.input, record.events[0] if record.events else None
        self._recorded_clock.record = record
        for digest in pages_named(row.body):
            self._journal.keep_page(self._recording.page(digest))
        if isinstance(given, inputs.Checkpoint):
            if isinstance(opened, runs.Gap) or (is_first and isinstance(opened, runs.Checkpointed)):
                await self._resume(row.seq, given.machines, opened)
        elif isinstance(given, inputs.Observed):
            if record.server:  # What befell the host itself is about its own log and process.
                known = (event for event in record.events if not isinstance(event, UnknownEvent))
                await self._record(record.server, *known)
        else:
            actor = await self._actor(record.server)
            actor.prompt(given, record.payload)
            await actor.settle()
            await actor.settle()  # For a fault in carrying out its effects.
            self._compare(row, record)

    async def _resume(self, seq: int, saved: Mapping[str, msgspec.Raw], opened: runs.SegmentOpened) -> None:
        """Nothing says what led to this checkpoint, so the host is put in its state."""
        for server in saved:
            m = restored(saved[server], opened.header.rules, self._limits, self._journal.page)
            if m is None:
                raise LogUnavailable(
                    f"record {seq} is a checkpoint of another release, and what led to it is missing"
                )
            await (await self._actor(server)).become(m)
        servers = {name: replace(standing, processes={}) for name, standing in opened.servers.items()}
        restated = replace(opened, header=self._journal.view.header, servers=servers)
        now, state = self._recorded_clock.record, inputs.Checkpoint(self._journal.machines())
        self._journal.append(Record(now.time, now.mono, "", state, (restated,)))
        await self._journal.commit()

    async def _actor(self, server: str) -> _PromptedActor:
        supervisor = self._supervisor
        if server not in supervisor.actors:
            supervisor.actors[server] = _PromptedActor(server, supervisor._services, supervisor._slots)
            self._nursery.start_soon(supervisor.actors[server].run)
            await trio.testing.wait_all_tasks_blocked()
        return cast(_PromptedActor, supervisor.actors[server])

    def _note_decision(self, record: Record) -> None:
        if not isinstance(record.input, inputs.Observed | inputs.Checkpoint):
            self._decided += record.events

    def _compare(self, row: Row, record: Record) -> None:
        recorded = tuple(event for event in record.events if not isinstance(event, ProcessStarted))
        decided, self._decided = tuple(self._decided), []
        if decided != recorded:
            found = Divergence(row.seq, row.run, replace(record, events=recorded), decided, None)
            raise AssertionError(describe.divergence(found))

    # The recording takes the place of these.

    def _make_clock(self) -> RunClock:
        return self._recorded_clock

    def _credentials(self, server: str, spec: ServerSpec, endpoint: Endpoint) -> Credentials:
        return Credentials()

    def _transport(self, wire: Wire, wiring: Wiring) -> Transport:
        return _ScriptedTransport(wiring, MessageTranslator(self._journal.page))

    async def _answer(self, question: ServerRequest) -> dict[str, Any]:
        """The embedder's callback sees the question. It is the recorded answer that counts."""
        is_offered = question.method.partition("/")[0] in self._offers()
        return await super()._answer(question) if is_offered else {}

    def _review(self, server: str) -> None:
        """What the gates hid is on record."""

    async def _watch(self) -> None:
        """No other process shares this host's files."""

    async def _keep_bounded(self) -> None:
        """Retention would go by the recording's age."""

    def _post(self, server: str, given: inputs.Input, payload: Any = None) -> None:
        _refuse()

    async def _request(self, request: Any) -> dict[str, Any]:
        _refuse()


def _refuse() -> NoReturn:
    raise RuntimeError("`play` makes the recorded calls and commands; for your own, use `Recording.host`")


@asynccontextmanager
async def relived(open_log: Callable[[], Log], run: str, options: HostOptions) -> AsyncIterator[Host]:
    with closing(open_log()) as log:
        async with in_scratch(lambda given: RelivedHost(given, log, run), options) as host:
            yield host
            await host._wait_for_the_end()
