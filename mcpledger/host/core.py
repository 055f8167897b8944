"""Opening and closing a host, and what can be read from it.

The parts of `Host` extend the methods here whose names begin with an underscore, and call `super()`.
"""

import contextvars
import difflib
import os
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec
import trio

from mcpledger.actors import machine
from mcpledger.actors.endpoint import Endpoint
from mcpledger.actors.machine.transitions import CONNECTING
from mcpledger.actors.services import ServerRequest, Services
from mcpledger.actors.supervisor import Supervisor
from mcpledger.actors.transports import make_transport
from mcpledger.actors.transports.base import Credentials, Transport, Wiring
from mcpledger.actors.transports.channel import name_failure
from mcpledger.config.documents import storable
from mcpledger.config.locations import Locations
from mcpledger.events import inputs, kinds
from mcpledger.events.errors import ConfigError, LogUnavailable, ServerUnavailable
from mcpledger.events.kinds.lifecycle import Faulted, ToolsHidden
from mcpledger.events.kinds.runs import RunHeader
from mcpledger.events.limits import Limits
from mcpledger.events.records import Record
from mcpledger.events.redaction import Digester, Redactor
from mcpledger.events.specs import Listing, ServerSpec, ServerState, Verdict, Wire
from mcpledger.events.version import __version__
from mcpledger.gates.planner import Plan, PlannedServer, make_plan
from mcpledger.host.interrupts import protect_descendants
from mcpledger.host.options import HostOptions
from mcpledger.host.registry import Registry
from mcpledger.store.clock import RunClock, off_loop
from mcpledger.store.decisions import current_user
from mcpledger.store.files import key_file
from mcpledger.store.history import Event, events_of
from mcpledger.store.journal import Journal
from mcpledger.store.sqlite import SqliteLog, SqliteWriter
from mcpledger.tools.values import ServerStatus, Tool, status_of


class Core:
    _plan: Plan
    _digester: Digester
    _redactor: Redactor
    _limits: Limits
    _journal: Journal
    _registry: Registry
    _supervisor: Supervisor
    _nursery: trio.Nursery

    def __init__(self, options: HostOptions) -> None:
        for name, allowed in (("capture", ("facts", "full")), ("durability", ("process", "fsync"))):
            if options.get(name, allowed[0]) not in allowed:
                raise ConfigError(f'{name} must be "{allowed[0]}" or "{allowed[1]}"')
        self._options = options
        self._applied: dict[str, PlannedServer] = {}
        self._reviewed: dict[str, tuple[Listing | None, ServerSpec]] = {}
        self._reviewed_version = -1
        self._background: set[trio.CancelScope] = set()
        self._is_open = False
        self._stopping = trio.CancelScope(shield=True)
        self._has_ended = trio.Event()

    @property
    def run(self) -> str:
        """The name of this opening of the host in the log."""
        return self._journal.run

    @property
    def log_path(self) -> Path:
        return self._journal.log.path

    def status(self) -> dict[str, ServerStatus]:
        return {name: status_of(name, standing) for name, standing in sorted(self._standings.items())}

    async def wait_ready(self, timeout: float | None = None) -> list[str]:
        """Wait until no server is connecting. Returns those that still are, if `timeout` passes first.

        A failed server raises nothing, unless its entry says `required`.
        """
        with trio.move_on_after(float("inf") if timeout is None else max(timeout, 0)):
            await self._wait_until_settled(self._standings)
        for name, standing in self._standings.items():
            if standing.spec.required and standing.state not in ("connected", "idle", "disabled", "closed"):
                raise ServerUnavailable(
                    f"it is required, but {standing.state}: {standing.reason}", server=name
                )
        return [name for name, standing in self._standings.items() if standing.state in CONNECTING]

    async def reconnect(self, server: str) -> None:
        """Connect a server, or "all", afresh, and wait until that has worked or failed."""
        is_all = server == "all" and server not in self._standings
        names = list(self._standings) if is_all else [self._server_named(server)]
        for name in names:
            self._post(name, inputs.Reconnect(current_user()))
        await self._wait_until_settled(names)

    async def events(self, after: Event | tuple[int, int] | int | None = None) -> AsyncIterator[Event]:
        """This run's events from its start, or those after an event or a `seq`, until the host closes."""
        if isinstance(after, Event):
            after = after.seq, after.index
        position = after if isinstance(after, tuple) else (after or 0, float("inf"))
        read_to = position[0] - 1
        # Its own connection, so that it can read the run's last events after the host has closed.
        with closing(SqliteLog(self.log_path)) as log:
            while True:
                had_ended, commits = self._has_ended.is_set(), self._journal.commits
                for row in log.rows(self.run, read_to):
                    read_to = row.seq
                    await trio.lowlevel.checkpoint()
                    for event in events_of([row]):
                        if (event.seq, event.index) > position:
                            yield event
                if had_ended:
                    return
                if commits == self._journal.commits and not self._has_ended.is_set():
                    await self._journal.committed.park()

    # What the other parts extend.

    async def _start(self) -> None:
        """The log is open and the plan is made. Nothing has been configured yet."""
        await self._apply(self._plan)

    async def _stop(self) -> None:
        """The host is closing. Background tasks have been cancelled; servers and log are still up."""
        await self._supervisor.stop()

    def _make_plan(self) -> Plan:
        """Runs off the event loop."""
        return make_plan(self._options, self._digester)

    def _make_clock(self) -> RunClock:
        return RunClock()

    def _offers(self) -> tuple[str, ...]:
        """The client capabilities that `_answer` can serve."""
        return ()

    async def _answer(self, question: ServerRequest) -> dict[str, Any]:
        raise NotImplementedError(question.method)

    def _deliver(self, server: str, method: str, params: dict[str, Any]) -> None:
        """A channel's message. This must not wait."""

    def _credentials(self, server: str, spec: ServerSpec, endpoint: Endpoint) -> Credentials:
        return Credentials()

    def _account(self, server: str, planned: PlannedServer) -> str:
        """Tells the stored sign-in that this server would use from any other. Runs off the event loop."""
        return ""

    def _transport(self, wire: Wire, wiring: Wiring) -> Transport:
        return make_transport(wire, wiring)

    def _hides(self, tool: Tool) -> Verdict | None:
        """Why this tool is kept out of the registry."""
        return None

    def _review(self, server: str) -> None:
        """Judge a server's tools: when its listing has changed, and whenever the rules have."""
        verdicts = {name: self._hides(tool) for name, tool in self._registry.known(server).items()}
        hidden = {name: verdict for name, verdict in verdicts.items() if verdict is not None}
        if hidden != self._standings[server].hidden:
            self._journal.observe(server, ToolsHidden(hidden))

    # What the other parts use.

    @property
    def _standings(self) -> dict[str, ServerState]:
        return self._journal.view.servers

    def _server_named(self, name: str) -> str:
        if name not in self._standings:
            raise ConfigError(f"no server is named {name!r}{suggestion(name, self._standings)}")
        return name

    def _post(self, server: str, given: inputs.Input, payload: Any = None) -> None:
        self._require_open(server)
        self._supervisor.actor(server).post(given, payload)

    def _require_open(self, server: str = "") -> None:
        if not self._is_open:
            raise ServerUnavailable("the host is closed", server=server)

    async def _record(self, server: str, *events: kinds.Event) -> None:
        """Put events on record that no machine decides. `server` is empty for the host itself."""
        if self._is_open:
            self._journal.observe(server, *events)
            await self._journal.commit()

    def _spawn(self, work: Callable[..., Awaitable[object]], *args: Any) -> None:
        """Run a task until the host closes. A bug in it goes on record and harms nothing else."""

        async def run() -> None:
            try:
                with scope:
                    await work(*args)
            except (Exception, SystemExit) as bug:
                await self._record("", Faulted(self._redactor.redact(name_failure(bug))))
            finally:
                self._background.discard(scope)

        self._require_open()
        scope = trio.CancelScope()
        self._background.add(scope)
        self._nursery.start_soon(run)

    async def _apply(self, plan: Plan) -> None:
        """Bring the servers into line with a plan, touching only those whose entry or verdict changed."""
        changed = {name: one for name, one in plan.servers.items() if _differs(self._applied.get(name), one)}
        accounts = await off_loop(lambda: {name: self._account(name, one) for name, one in changed.items()})
        self._require_open()
        self._redactor.learn(secret for one in changed.values() for secret in one.endpoint.secrets)
        said = self._plan.notes if plan is not self._plan else []
        for server, note in plan.notes:
            if (server, note) not in said:
                self._journal.observe(server, note)
        for name in self._applied.keys() - plan.servers.keys():
            self._post(name, inputs.Stop(removed=True))
        self._plan, self._applied = plan, dict(plan.servers)
        starts = self._options.get("connect", True)
        for name, one in changed.items():
            offers = tuple(offer for offer in self._offers() if offer != "roots" or one.spec.roots)
            spec = msgspec.structs.replace(one.spec, account=accounts[name], offers=offers)
            memory = self._journal.log.memory(spec.cache_key)
            given = inputs.Configure(spec, one.verdict, one.blocked, memory, secrets.randbits(32), starts)
            self._post(name, given, one.endpoint)
        for name in plan.servers.keys() & self._standings.keys():
            self._review(name)
        await self._journal.commit()
        await self._supervisor.settle()

    async def _wait_until_settled(self, servers: Iterable[str]) -> None:
        names = list(servers)
        await trio.lowlevel.checkpoint()
        await self._supervisor.settle(names)
        # One at a time, so that a change costs one look however many servers there are.
        while connecting := [name for name in names if self._is_connecting(name)]:
            for name in connecting:
                while self._is_connecting(name):
                    if self._journal.failure:
                        await self._journal.require_writable()
                    await self._journal.changed.park()
        await self._supervisor.settle(names)

    def _is_connecting(self, name: str) -> bool:
        return name in self._standings and self._standings[name].state in CONNECTING

    # Opening and closing.

    async def _open(self) -> None:
        locations = self._options.get("locations") or Locations.from_environment()
        self._digester = Digester(await off_loop(lambda: key_file(locations.state / "digest.key")))
        self._redactor = Redactor(self._digester)
        self._plan = await off_loop(self._make_plan)
        self._limits = _limits_from({**self._plan.tuning.limits, **self._options.get("limits", {})})
        with trio.CancelScope(shield=True):
            await self._open_journal()
            is_running = trio.Event()
            # A system task, not a nursery in the caller's: hosts can then close in any order and from any
            # task, an exception in the caller's block stays unwrapped, and Ctrl-C lands in the caller's code.
            trio.lowlevel.spawn_system_task(self._serve, is_running, context=contextvars.copy_context())
            await is_running.wait()
        try:
            if not await self._journal.commit():
                raise LogUnavailable(self._journal.failure)
            await self._start()
        except BaseException:
            await self._close()
            raise

    async def _open_journal(self) -> None:
        plan, options = self._plan, self._options
        path = Path(options.get("log") or plan.locations.default_log(plan.project)).expanduser().absolute()
        run, fsync = secrets.token_hex(8), options.get("durability") == "fsync"
        writer, log = await off_loop(lambda: (SqliteWriter(path, run, fsync=fsync), SqliteLog(path)))
        header = RunHeader(
            version=__version__,
            rules=machine.RULES,
            limits=msgspec.structs.asdict(self._limits),
            project=storable(str(plan.project)),
            managed_dir=storable(str(plan.locations.managed)),
            user=current_user(),
            hostname=socket.gethostname(),
            pid=os.getpid(),
            capture=options.get("capture", "facts"),
        )
        self._journal = Journal(run, header, writer, log, self._make_clock(), fsync)
        self._journal.observers.append(self._review_if_listed)
        self._registry = Registry(self._journal.view, self._journal.page, self._redactor.restore)

    async def _serve(self, is_running: trio.Event) -> None:
        protect_descendants()
        keeps_bodies = self._options.get("capture") == "full"
        shared = (self._journal, self._limits, self._digester, self._redactor, keeps_bodies)
        services = Services(*shared, self._answer, self._deliver, self._credentials, self._transport)
        try:
            async with trio.open_nursery() as self._nursery:
                self._supervisor = Supervisor(services, self._nursery)
                self._is_open = True
                is_running.set()
                await trio.sleep_forever()
        finally:
            self._is_open = False
            self._stopping.cancel()  # If the actors are gone, nobody may wait for them.
            with trio.CancelScope(shield=True):
                await self._journal.close()
            self._has_ended.set()
            self._journal.committed.unpark_all()

    async def _close(self) -> None:
        self._is_open = False
        for scope in self._background:
            scope.cancel()
        try:
            with self._stopping:
                await self._stop()
        finally:
            self._nursery.cancel_scope.cancel()
            with trio.CancelScope(shield=True):
                await self._has_ended.wait()

    def _review_if_listed(self, record: Record) -> None:
        """Runs as a record is appended, so that no reader sees a listing before the gates have."""
        view = self._journal.view
        if view.version == self._reviewed_version:
            return
        self._reviewed_version, standing = view.version, view.servers.get(record.server)
        if standing is not None:
            listing, reviewed = standing.known.listings.get("tools"), self._reviewed.get(record.server)
            if reviewed is None or reviewed[0] is not listing or reviewed[1] is not standing.spec:
                self._reviewed[record.server] = listing, standing.spec
                self._review(record.server)


def suggestion(name: str, names: Iterable[str]) -> str:
    near = difflib.get_close_matches(name, list(names), n=1, cutoff=0.7)
    return f"; did you mean {near[0]}?" if near else ""


def _differs(old: PlannedServer | None, new: PlannedServer) -> bool:
    return (
        old is None
        or (old.spec, old.blocked) != (new.spec, new.blocked)
        or (new.blocked is not None and old.verdict != new.verdict)
    )


def _limits_from(overrides: Mapping[str, int]) -> Limits:
    for name, value in overrides.items():
        if name not in Limits.__struct_fields__:
            raise ConfigError(f"there is no limit named {name!r}{suggestion(name, Limits.__struct_fields__)}")
        if type(value) is not int or value < 0:
            raise ConfigError(f"the limit {name} must be a whole number, not {value!r}")
        if not value and name in ("local_starts_max", "remote_starts_max", "posts_max"):
            raise ConfigError(f"the limit {name} must be at least 1, or nothing would ever have its turn")
    return Limits(**overrides)
