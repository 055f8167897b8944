"""The keyword arguments of `open_host`."""

import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Literal, cast

from mcpledger.actors.auth.login import SignInRequest
from mcpledger.config.documents import kind_of
from mcpledger.config.options import ConfigOptions, StrPath
from mcpledger.events.errors import ConfigError
from mcpledger.gates.hooks import Hook
from mcpledger.tools.functions import Functions
from mcpledger.tools.server_requests import ElicitAnswer, ElicitRequest, SampleAnswer, SampleRequest

_CALLBACKS = ("approve", "ask", "classifier", "elicit", "sample", "sign_in")
_TEXTS = {
    "allow": "rules",
    "deny": "rules",
    "channels": "servers' names",
    "mcp_config": "files or JSON text",
    "settings": "files or JSON text",
    "plugins": "folders",
    "roots": "folders",
}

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


def checked(options: HostOptions) -> HostOptions:
    """Without those that are None. These mistakes would otherwise show late, or as something else."""
    given = {name: value for name, value in options.items() if value is not None}
    for name, value in given.items():
        if name in _CALLBACKS and not callable(value):
            raise ConfigError(f"{name}= takes a function, not {kind_of(value)}")
        if name in _TEXTS:
            given[name] = _texts(name, value)
    return cast(HostOptions, given)


def _texts(name: str, value: object) -> list[object]:
    is_many = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    items = list(cast(Iterable[object], value)) if is_many else [value]
    for item in items:
        if not isinstance(item, str | os.PathLike):
            raise ConfigError(f"{name}= takes {_TEXTS[name]}, not {kind_of(item)}")
    return items
