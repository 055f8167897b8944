"""Answers to what servers ask of the host."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mcpledger.actors.services import Refusal, ServerRequest
from mcpledger.config.options import several
from mcpledger.events.errors import ServerError
from mcpledger.events.kinds.traffic import InputGiven, InputRequested
from mcpledger.host.callbacks import consult
from mcpledger.host.calling import Invocation, Request
from mcpledger.host.gating import Gating
from mcpledger.toolbox.background import asking
from mcpledger.tools.server_requests import ElicitRequest, SampleRequest
from mcpledger.tools.values import objects_at

_REFUSED, _INVALID_PARAMS, _VISIT_REQUIRED = -1, -32602, -32042


class Answering(Gating):
    def _offers(self) -> tuple[str, ...]:
        sample = self._options.get("sample")
        offers = {"roots": self._roots(), "elicitation": self._can_elicit(), "sampling": sample}
        return tuple(name for name, has in offers.items() if has)

    def _can_elicit(self) -> bool:
        return self._options.get("elicit") is not None

    def _roots(self) -> list[Path]:
        roots = self._options.get("roots")
        if roots is None:
            return [self._plan.project] if self._options.get("project") is not None else []
        return [Path(root).resolve() for root in several(roots)]

    async def _answer(self, question: ServerRequest) -> dict[str, Any]:
        if question.method == "roots/list":
            present = filter(os.path.exists, self._roots())
            return {"roots": [{"uri": root.as_uri(), "name": root.name} for root in present]}
        if question.method == "sampling/createMessage":
            return await self._sample(SampleRequest(question.server, question.params))
        try:
            request = ElicitRequest._of(question.server, question.params)
        except ValueError as flaw:
            raise Refusal(_INVALID_PARAMS, str(flaw)) from None
        notes = question.context.notes if isinstance(question.context, Invocation) else {}
        with asking(notes):
            return await self._elicit(request, notes)

    async def _sample(self, request: SampleRequest) -> dict[str, Any]:
        if request.params.get("tools") or request.params.get("toolChoice"):
            raise Refusal(_INVALID_PARAMS, "the host does not offer sampling with tools")
        sample: Any = self._options.get("sample")
        answer = await _consult_quietly(sample, request)
        if answer is None:
            raise Refusal(_REFUSED, "the completion was refused")
        return request._result(answer)

    async def _elicit(self, request: ElicitRequest, notes: dict[str, Any]) -> dict[str, Any]:
        elicit: Any = notes.get("elicit") or self._options.get("elicit")
        return request._result(await _consult_quietly(elicit, request) if elicit else "decline")

    async def _request(self, request: Request) -> dict[str, Any]:
        try:
            return await super()._request(request)
        except ServerError as error:
            if error.code != _VISIT_REQUIRED or not await self._visit(request, error.data):
                raise
        return await super()._request(request)

    async def _visit(self, request: Request, data: Any) -> bool:
        """In revision 2025-11-25 a server may turn a request away, unrun, until some URLs are visited."""
        server, invocation = request.server, request.invocation
        visits = objects_at(data, "elicitations") if isinstance(data, dict) else []
        if not (self._can_elicit() and 0 < len(visits) <= self._limits.input_rounds_max):
            return False
        for visit in visits:
            question = ServerRequest(server, "elicitation/create", visit | {"mode": "url"}, invocation)
            await self._record(server, InputRequested((question.method,)))
            try:
                given = InputGiven(actions=((await self._answer(question))["action"],))
            except Refusal as refusal:
                given = InputGiven(reason=str(refusal))
            except Exception as error:
                given = InputGiven(reason=self._redactor.redact(f"the host's callback failed: {error!r}"))
            await self._record(server, given)
            if given.actions != ("accept",):
                return False
        return True


async def _consult_quietly(callback: Callable[[Any], Any], request: object) -> Any:
    """A failure is told to the server and the log, so its text, which could hold an answer, is left out."""
    try:
        return await consult(callback, request)
    except (Exception, SystemExit) as error:
        logging.getLogger("mcpledger").exception("the callback for a server's question raised")
        raise RuntimeError(f"it raised {type(error).__name__}") from None
