"""A machine on a bench: inputs by hand, and time that passes only when told to."""

import msgspec

from mcpledger.actors import machine
from mcpledger.actors.codec import listings
from mcpledger.events import effects, inputs
from mcpledger.events.limits import Limits
from mcpledger.events.pages import content_digest, encode_page
from mcpledger.events.specs import Handle, ServerSpec

BODY = Handle(2, "0")
EPOCH_MS = 1_800_000_000_000


class Bench:
    def __init__(self):
        self.pages = {}
        self.machine = machine.Machine(limits=Limits(), pages=self.pages.__getitem__)
        self.now = 0
        self.timer = None

    def give(self, incoming):
        """One step, as the actor takes it."""
        events, decided = machine.step(self.machine, incoming, EPOCH_MS + self.now, self.now)
        self.timer = next((effect.at for effect in decided if isinstance(effect, effects.Wake)), self.timer)
        return events, decided

    # Shorthands for inputs. `attempt` is the current one unless it is given.

    def configure(self, transport, blocked=None, **fields):
        return inputs.Configure(ServerSpec(transport, "test", prefix="mcp__s__", **fields), blocked=blocked)

    def begin(self):
        return machine.opening(self.machine, self.machine.attempt)

    def opened(self):
        return inputs.Opened(self.machine.attempt)

    def call(self, number, name="write", **fields):
        tool = self.machine.tools.get(name)
        return inputs.StartCall(number, name, BODY, definition=tool.hash if tool else "", **fields)

    def reply(self, request, attempt=None, **facts):
        return inputs.Reply(attempt or self.machine.attempt, request, BODY, **facts)

    def error(self, request, code, message=""):
        return self.reply(request, error=inputs.RpcError(code, message))

    def handshake(self, request, revision, *capabilities, session=False):
        return self.reply(
            request, handshake=inputs.Handshake((revision,), capabilities, session=BODY if session else None)
        )

    def tools(self, request, *names, description="", **facts):
        page = listings.page_of(
            "tools/list", [{"name": name, "description": description} for name in names], str
        )
        digest = content_digest(encode_page(page))
        self.pages[digest] = page
        return self.reply(request, page=digest, **facts)

    def status(self, request, status, text="", attempt=None):
        return inputs.Rejected(attempt or self.machine.attempt, request, status, text)

    def after(self, delay_ms, incoming):
        self.now += delay_ms
        return incoming

    def limited(self, incoming, **limits):
        self.machine.limits = Limits(**limits)
        return incoming

    def tick(self):
        """Let time pass until the timer fires."""
        self.now, self.timer = max(self.now, self.timer), None
        return inputs.Tick()


def show_effect(effect):
    fields = msgspec.to_builtins(effect)
    return " ".join([fields.pop("do"), *(f"{name}={value}" for name, value in fields.items())])
