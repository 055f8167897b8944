"""OpenTelemetry, which is imported only by a host that asks for it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from mcpledger.host.call import Call
from mcpledger.host.runtime import Runtime

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

    from mcpledger.host.spans import Spans

_NO_SPAN = nullcontext(lambda _result: None)


class Telemetry:
    """Traces requests and attempts to connect, if the host was given a tracer provider."""

    def __init__(self, runtime: Runtime, tracer: "Tracer | None") -> None:
        self._runtime = runtime
        self._spans: Spans | None = None
        if tracer is not None:
            from mcpledger.host import spans

            self._spans = spans.Spans(tracer, lambda server: runtime.servers.get(server))
            runtime.journal.observers.append(self._spans.observe)

    def request(self, call: Call, name: str) -> AbstractContextManager[Callable[[dict[str, Any]], None]]:
        """A request's span. It yields a function that takes the result."""
        if self._spans is None:
            return _NO_SPAN
        return self._spans.request(call.server, call.method, self._runtime.redactor.redact(name), call.meta)
