"""The keyword arguments of `open_host`."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Literal

from mcpledger.actors.auth.login import SignInRequest
from mcpledger.config.options import ConfigOptions, StrPath
from mcpledger.gates.hooks import Hook
from mcpledger.tools.functions import Functions
from mcpledger.tools.questions import ElicitAnswer, ElicitRequest, SampleAnswer, SampleRequest

# Returns the URL that the browser came back to, if the user pasted it; False gives up; anything else waits.
SignInCallback = Callable[[SignInRequest], Awaitable[object] | object]


class HostOptions(ConfigOptions, total=False):
    connect: bool  # False starts each server only when it is first needed.
    limits: Mapping[str, int]

    # The embedder's own code.
    functions: Functions
    hooks: Sequence[Hook]
    elicit: Callable[[ElicitRequest], Awaitable[ElicitAnswer] | ElicitAnswer] | None
    sample: Callable[[SampleRequest], Awaitable[SampleAnswer] | SampleAnswer] | None
    sign_in: SignInCallback | None  # Called whenever a server needs a person, in place of `needs-auth`.
    roots: Sequence[StrPath] | None  # By default the project's folder, if `project` is given.

    # The log.
    log: StrPath | None
    capture: Literal["facts", "full"]
    durability: Literal["process", "fsync"]
    log_max_bytes: float  # The log remembers this and the next. `math.inf` is no bound.
    log_max_age: float
    ship: str | None  # The URL of the fleet's log.
    telemetry: object  # True for the global tracer provider, or a `TracerProvider`.
