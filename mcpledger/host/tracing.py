"""OpenTelemetry: a span for each request and each attempt to connect."""

from typing import TYPE_CHECKING, Any

from mcpledger.events.errors import ConfigError
from mcpledger.host.calling import Request
from mcpledger.host.gating import Gating
from mcpledger.host.options import HostOptions

if TYPE_CHECKING:
    from mcpledger.host.spans import Spans


class Tracing(Gating):
    def __init__(self, options: HostOptions) -> None:
        super().__init__(options)
        self._spans: Spans | None = None
        if provider := options.get("telemetry"):
            try:
                from mcpledger.host import spans
            except ImportError:
                raise ConfigError(
                    "telemetry needs OpenTelemetry: install mcpledger with its extra `otel`"
                ) from None
            self._spans = spans.Spans(provider, lambda server: self._standings.get(server))

    async def _start(self) -> None:
        if self._spans is not None:
            self._journal.observers.append(self._spans.observe)
        await super()._start()

    async def _request(self, request: Request) -> dict[str, Any]:
        if self._spans is None:
            return await super()._request(request)
        name, meta = self._redactor.redact(request.name), request.invocation.meta
        with self._spans.request(request.server, request.method, name, meta) as note_result:
            result = await super()._request(request)
            note_result(result)
            return result
