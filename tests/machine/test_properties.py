"""Any inputs in any order: the machine keeps its promises."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from mcpledger.actors import machine
from mcpledger.actors.machine.transitions import BLOCKED
from mcpledger.events import effects, inputs
from mcpledger.events.kinds import lifecycle, traffic
from mcpledger.store.views import RunView
from tests.machine.bench import EPOCH_MS, Bench

picks = st.integers(0, 7)


class Connection(RuleBasedStateMachine):
    @initialize(transport=st.sampled_from(["stdio", "http"]), modern=st.booleans(), restart=st.booleans())
    def start(self, transport, modern, restart):
        self.bench, self.view, self.is_modern = Bench(), RunView(), modern
        self.entry = {"transport": transport, "restart": restart, "silence_ms": 5_000}
        self.owed = []
        self.calls, self.ends, self.answers, self.may_have_run = 0, Counter(), Counter(), Counter()
        self.give(self.bench.configure(**self.entry))
        self.behave()

    def give(self, incoming):
        bench = self.bench
        twin = machine.restore(machine.checkpoint(bench.machine), bench.machine.limits, bench.machine.pages)
        events, decided = bench.give(incoming)
        assert machine.step(twin, incoming, EPOCH_MS + bench.now, bench.now) == (events, decided)
        assert not any(isinstance(event, lifecycle.Faulted) for event in events), events
        self.view.apply(EPOCH_MS + bench.now, "s", events)
        self.ends.update(event.call for event in events if isinstance(event, traffic.CallEnded))
        for effect in decided:
            if isinstance(effect, effects.Answer):
                self.answers[effect.call] += 1
                self.ends.update([effect.call] * effect.is_open)  # The host ends those.
            elif isinstance(effect, effects.Admit | effects.Open | effects.Send | effects.Listen):
                assert bench.machine.state not in BLOCKED
                self.owed.append(effect)
                self.may_have_run[getattr(effect, "call", None)] += 1

    def answer(self, owed):
        """What a healthy server, or the actor, does about an effect."""
        bench, attempt = self.bench, owed.attempt
        if isinstance(owed, effects.Admit):
            return machine.opening(bench.machine, attempt)
        if isinstance(owed, effects.Open):
            return inputs.Opened(attempt)
        if isinstance(owed, effects.Listen) or owed.method == "notifications/initialized":
            return inputs.Accepted(attempt, owed.request)
        if owed.method == "tools/list":
            return bench.tools(owed.request, "write", attempt=attempt)
        if owed.method == ("server/discover" if self.is_modern else "initialize"):
            session = None if self.is_modern or self.entry["transport"] == "stdio" else bench.reply(0).body
            return bench.reply(
                owed.request,
                attempt,
                handshake=inputs.Handshake((owed.revision,), ("tools",), session=session),
            )
        is_known = owed.method in ("tools/call", "ping")
        return bench.reply(owed.request, attempt, error=None if is_known else inputs.RpcError(-32601))

    @rule()
    def behave(self):
        while self.owed:
            self.give(self.answer(self.owed.pop(0)))

    @precondition(lambda self: self.owed)
    @rule(pick=picks, twice=st.booleans())
    def answer_one(self, pick, twice):
        owed = self.owed.pop(pick % len(self.owed))
        for _ in range(1 + twice):
            self.give(self.answer(owed))

    @precondition(lambda self: self.entry["transport"] == "http" and self.owed)
    @rule(pick=picks, how=st.sampled_from([400, 401, 404, 410, 503, "dropped", "unreachable", "resumable"]))
    def fail_one(self, pick, how):
        owed = self.owed[pick % len(self.owed)]
        if not isinstance(owed, effects.Send | effects.Listen):
            return
        self.owed.remove(owed)
        if how in (400, 401, 404, 410, "unreachable"):
            self.may_have_run[getattr(owed, "call", None)] -= 1
        facts = {"sent": how != "unreachable", "resumable": how == "resumable"}
        is_status = isinstance(how, int)
        about = owed.attempt, owed.request, how
        self.give(inputs.Rejected(*about) if is_status else inputs.Broken(*about, **facts))

    @rule(timeout_ms=st.sampled_from([None, 0, 3_000]))
    def call(self, timeout_ms):
        self.calls += 1
        self.give(self.bench.call(self.calls, timeout_ms=timeout_ms))

    @rule(back=picks)
    def cancel(self, back):
        self.give(inputs.Cancel(self.calls - back))

    @rule(back=st.integers(0, 1))
    def lose(self, back):
        self.give(inputs.Lost(self.bench.machine.attempt - back, "gone"))

    @rule(incoming=st.sampled_from([inputs.Reconnect(), inputs.Start(), inputs.Refresh()]))
    def command(self, incoming):
        self.give(incoming)

    @rule(
        blocked=st.sampled_from([None, None, "disabled", "policy-rejected"]), identity=st.sampled_from("ab")
    )
    def configure(self, blocked, identity):
        self.give(self.bench.configure(blocked=blocked, identity=identity, **self.entry))

    @rule()
    def announce_change(self):
        self.give(inputs.Notified(self.bench.machine.attempt, "notifications/tools/list_changed"))

    @precondition(lambda self: self.bench.timer is not None)
    @rule()
    def wait(self):
        self.give(self.bench.tick())

    @invariant()
    def a_call_ends_once_and_runs_at_most_once(self):
        for number in range(1, self.calls + 1):
            assert self.ends[number] == self.answers[number] == (number not in self.bench.machine.calls)
            assert self.may_have_run[number] <= 1

    @invariant()
    def an_open_call_has_a_timer(self):
        deadlines = [call.deadline for call in self.bench.machine.calls.values()]
        assert not deadlines or self.bench.timer <= min(deadlines)

    @invariant()
    def the_view_agrees_with_the_machine(self):
        server_state = self.view.servers["s"]
        assert (server_state.state, server_state.known) == (
            self.bench.machine.state,
            self.bench.machine.known,
        )

    def teardown(self):
        self.give(inputs.Stop())
        assert sorted(self.ends.elements()) == list(range(1, self.calls + 1))


TestConnection = Connection.TestCase
TestConnection.settings = settings(max_examples=120, stateful_step_count=40)
