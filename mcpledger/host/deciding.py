"""Standing decisions in a running host: making them, noticing those of other processes, and reloading."""

import logging
import threading
from collections.abc import Iterable
from copy import deepcopy
from functools import partial

import trio

from mcpledger.config.documents import storable
from mcpledger.config.options import ApprovalRequest, anchored
from mcpledger.events import inputs
from mcpledger.events.errors import ConfigError, LogUnavailable
from mcpledger.events.kinds import gates
from mcpledger.gates import choices
from mcpledger.gates.approval import entry_digest
from mcpledger.gates.choices import Choices
from mcpledger.gates.drift import for_run_log
from mcpledger.gates.planner import Plan, make_plan
from mcpledger.gates.summaries import visible, what_will_run
from mcpledger.host.callbacks import consult
from mcpledger.host.calling import Calling
from mcpledger.host.options import HostOptions
from mcpledger.store.clock import off_loop
from mcpledger.store.decisions import Decisions, stamped

_POLL_S = 0.2
_logger = logging.getLogger("mcpledger.config")


def _is_about_files(decision: gates.SavedDecision) -> bool:
    """Another process gave it on the files as they are now, which may be newer than this host has read."""
    if isinstance(decision, gates.Commanded):
        return decision.command == "reconnect"
    return isinstance(decision, gates.EntryDecided | gates.TrustDecided)


class Deciding(Calling):
    _decisions: Decisions

    def __init__(self, options: HostOptions) -> None:
        super().__init__(options)
        self._sources = anchored(options)
        self._updating = trio.Lock()
        self._saving = trio.Lock()
        self._unsaved: Choices = []
        self._own: Choices = []  # Acted on already, and still to come back from the decisions log.
        self._made_here: Choices = []  # On the entries that this host has, so no file need be read.
        self._questions: dict[str, trio.Event] = {}  # Servers that `approve=` is being asked about.
        self._asked: set[tuple[str, str]] = set()

    async def approve(self, server: str) -> None:
        """Approve a project's entry as this host has read it, and the changes seen in the server's tools."""
        await self._decide(choices.approving(self._server_named(server), self._plan, self._decisions))
        await self._wait_until_settled([server])

    async def decline(self, server: str) -> None:
        """Decline a project's entry, for later runs too."""
        await self._decide(choices.declining(self._server_named(server), self._plan))

    async def enable(self, server: str) -> None:
        """Switch a server, or "all", on again, and wait until connecting has worked or failed."""
        names = self._switchable(server)
        await self._decide(choices.switching(names, self._plan, on=True))
        await self._wait_until_settled(names)

    async def disable(self, server: str) -> None:
        """Stop a server, or "all", in every host of this project, now and in later runs."""
        await self._decide(choices.switching(self._switchable(server), self._plan, on=False))

    async def reload(self) -> None:
        """Read all files again, and touch only the servers whose entry or verdict changed.

        Raises `ConfigError`, and changes nothing, if a file that was in use can no longer be read.
        """
        self._require_open()
        before = {name: (one.spec, one.blocked) for name, one in self._plan.servers.items()}
        await self._catch_up()
        async with self._updating:
            await self._apply((await self._read_again()).under(self._decisions))
        after = self._plan.servers.items()
        await self._wait_until_settled(
            name for name, one in after if before.get(name) != (one.spec, one.blocked)
        )

    # What the other parts extend or use.

    async def _on_command(self, server: str, command: gates.Commanded) -> None:
        """Another process posted a command for one of this host's servers."""
        if command.command == "reconnect":
            self._post(server, inputs.Reconnect(command.who))

    def _glance(self) -> object:
        """A cheap look at other shared files, from the watcher's thread. It must not raise."""
        return None

    def _on_poll(self) -> None:
        """What `_glance` returns may have changed. This must not wait."""

    def _note(self, noticed: Choices) -> None:
        """Act at once on what the host itself has seen, and save it in the background."""
        for server, decision in noticed:
            self._decisions.apply(server, decision)
            self._journal.observe(server, for_run_log(decision))
        self._unsaved += noticed
        if noticed and self._is_open:
            self._spawn(self._save)

    # The host's life.

    def _make_plan(self) -> Plan:
        return make_plan(self._sources, self._digester, self._plan.project if self._is_open else None)

    async def _start(self) -> None:
        self._decisions = self._plan.decisions
        for server, decision in self._decisions.in_force(self._plan.servers):
            self._journal.observe(server, for_run_log(decision))
        if self._options.get("trust_project"):
            self._journal.observe("", stamped(gates.TrustDecided(trusted=True, for_this_run=True)))
        async with self._updating:
            await super()._start()
        self._spawn(self._watch)

    async def _stop(self) -> None:
        await super()._stop()
        await self._save()

    async def _apply(self, plan: Plan) -> None:
        self._note([(name, stamped(one)) for name, one in choices.adoptions(plan, self._decisions)])
        said = self._plan.notes if plan is not self._plan else []
        for server, note in plan.notes:
            if isinstance(note, gates.ConfigWarning) and (server, note) not in said:
                _logger.warning("%s", visible(f"{server}: {note.describe()}" if server else note.describe()))
        await super()._apply(plan)
        for name in list(self._questions):
            if name not in plan.servers or plan.servers[name].blocked != "needs-approval":
                self._questions.pop(name).set()  # Perhaps it was answered in another terminal.
        if self._options.get("approve") and self._is_open:
            waiting = {
                (name, entry_digest(one.resolved.source))
                for name, one in plan.servers.items()
                if one.resolved and one.blocked == "needs-approval"
            }
            if questions := {name: trio.Event() for name, _ in sorted(waiting - self._asked)}:
                self._asked |= waiting
                self._questions |= questions
                self._spawn(self._ask_approval, plan, questions)

    async def _wait_until_settled(self, servers: Iterable[str]) -> None:
        names = list(servers)
        for name in names:
            if name in self._questions:
                await self._questions[name].wait()
        await super()._wait_until_settled(names)

    # Decisions.

    def _switchable(self, server: str) -> list[str]:
        configured = [name for name, one in self._plan.servers.items() if one.resolved]
        if server == "all" and server not in configured:
            return configured
        if self._server_named(server) not in configured:
            raise ConfigError("it has no entry to switch; deny its tools instead", server=server)
        return [server]

    async def _decide(self, made: Choices) -> None:
        self._require_open()
        made = [(server, stamped(decision)) for server, decision in made]
        await self._save()
        with trio.CancelScope(shield=True):
            self._made_here += made
            try:
                if made:
                    await off_loop(partial(self._plan.decision_log.append, *made))
                await self._catch_up()
            finally:
                for one in made:
                    self._made_here.remove(one)

    async def _save(self) -> None:
        with trio.CancelScope(shield=True):
            async with self._saving:
                unsaved, self._unsaved = self._unsaved, []
                if not unsaved:
                    return
                self._own += unsaved
                try:
                    await off_loop(partial(self._plan.decision_log.append, *unsaved))
                except LogUnavailable as error:
                    self._own = [one for one in self._own if one not in unsaved]
                    self._journal.observe("", gates.ConfigWarning(f"{error}; pins last only for this run"))
                await self._journal.commit()

    async def _watch(self) -> None:
        """In a thread and on real time, so that it neither wakes the loop nor spins a virtual clock."""
        log, has_stopped = self._plan.decision_log, threading.Event()
        seen: tuple[int, object] = self._decisions.position, None

        def next_change() -> tuple[int, object]:
            while (now := (log.size(), self._glance())) == seen and not has_stopped.wait(_POLL_S):
                pass
            return now

        limiter = trio.CapacityLimiter(1)
        try:
            while True:
                seen = await trio.to_thread.run_sync(next_change, abandon_on_cancel=True, limiter=limiter)
                self._on_poll()
                try:
                    await self._catch_up()
                except LogUnavailable as error:
                    await self._record("", gates.ConfigWarning(str(error)))
        finally:
            has_stopped.set()

    async def _catch_up(self) -> None:
        async with self._updating:
            log = self._plan.decision_log
            was_replaced = log.size() < self._decisions.position
            news = await off_loop(partial(log.after, 0 if was_replaced else self._decisions.position))
            # What has been read must also be acted on.
            with trio.CancelScope(shield=True):
                if was_replaced:
                    self._decisions = Decisions()
                self._decisions.position = news.position
                taken = [one for one in news.decisions if self._take(*one)]
                others = [one[1] for one in taken if one not in self._made_here]
                plan = before = self._plan
                if was_replaced or any(map(_is_about_files, others)):
                    try:
                        plan = await self._read_again()
                    except ConfigError as error:
                        await self._record("", gates.ConfigWarning(f"{error}; the host goes on as it was"))
                if (taken or was_replaced) and self._is_open:
                    await self._apply(plan.under(self._decisions))
                self._pass_on_commands(taken, before)

    def _take(self, server: str, decision: gates.SavedDecision) -> bool:
        """Returns whether the host has to act on it."""
        if (server, decision) in self._own:
            self._own.remove((server, decision))
            return False
        if isinstance(decision, gates.ToolDrifted):
            return False  # Each host reports what it sees for itself.
        self._decisions.apply(server, decision)
        if isinstance(decision, gates.ToolsPinned) and not decision.approved:
            return False
        if self._is_open and (not server or server in self._plan.servers):
            self._journal.observe(server, for_run_log(decision))
        return True

    def _pass_on_commands(self, taken: Choices, before: Plan) -> None:
        for server, decision in taken:
            if isinstance(decision, gates.Commanded) and self._is_open:
                for name, one in self._plan.servers.items():
                    is_fresh = name not in before.servers or before.servers[name].spec != one.spec
                    if is_fresh and decision.command == "reconnect" and self._options.get("connect", True):
                        continue  # Its new entry is connecting already.
                    if one.resolved and server in ("", name):
                        self._spawn(self._on_command, name, decision)

    async def _read_again(self) -> Plan:
        """A file caught half-edited must not take its servers, or its denials, out of a running host."""
        plan = await off_loop(self._make_plan)
        known = {error.file for error in self._plan.skipped}
        loses_trust = self._plan.is_trusted and not plan.is_trusted  # No file may hold that up.
        for error in plan.skipped:
            if error.file not in known and not loses_trust:
                raise ConfigError(str(error))
        return plan

    async def _ask_approval(self, plan: Plan, questions: dict[str, trio.Event]) -> None:
        """One at a time, as a person would want them."""
        try:
            for name, answered in questions.items():
                if self._plan.servers.get(name, plan.servers[name]).blocked == "needs-approval":
                    await self._ask_about(name, plan)
                answered.set()
        finally:
            for answered in questions.values():
                answered.set()

    async def _ask_about(self, name: str, plan: Plan) -> None:
        server, callback = plan.servers[name], self._options.get("approve")
        assert server.resolved is not None and callback is not None
        entry, summary = deepcopy(server.resolved.source.raw), what_will_run(server.resolved, plan.notes)
        try:
            answer = await consult(
                callback, ApprovalRequest(name, server.spec.file, server.verdict.reason, summary, entry)
            )
            if answer is True:
                await self._decide(choices.approving(name, plan, Decisions()))
            elif answer is False:
                await self._decide(choices.declining(name, plan))
        except Exception as error:
            cause = self._redactor.redact(storable(f"{type(error).__name__}: {error}"))
            await self._record(name, gates.ConfigWarning(f"asking for approval failed: {cause}"))
