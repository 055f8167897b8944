"""Answers to what servers ask of the host."""

import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, cast

from mcpledger.actors.services import Question
from mcpledger.config.options import StrPath, several
from mcpledger.events.errors import ServerError
from mcpledger.events.kinds.traffic import InputGiven, InputRequested
from mcpledger.host.callbacks import consult
from mcpledger.host.calling import Invocation, Request
from mcpledger.host.gating import Gating
from mcpledger.host.tasks import asking
from mcpledger.tools.questions import ElicitAnswer, SampleRequest
from mcpledger.tools.questions import ElicitRequest as ElicitRequest
from mcpledger.tools.values import objects_at

_VISIT_REQUIRED = -32042
SampleAnswer = str | Mapping[str, Any] | None


class AnsweringOptions(TypedDict, total=False):
    roots: Sequence[StrPath] | None  # By default the project's folder, if `project` is given.
    elicit: Callable[[ElicitRequest], Awaitable[ElicitAnswer] | ElicitAnswer] | None
    sample: Callable[[SampleRequest], Awaitable[SampleAnswer] | SampleAnswer] | None


class Answering(Gating):
    def _offers(self) -> tuple[str, ...]:
        sample = cast(AnsweringOptions, self._options).get("sample")
        offers = {"roots": self._roots(), "elicitation": self._can_elicit(), "sampling": sample}
        return tuple(name for name, has in offers.items() if has)

    def _can_elicit(self) -> bool:
        return self._options.get("elicit") is not None

    def _roots(self) -> list[Path]:
        roots = cast(AnsweringOptions, self._options).get("roots")
        if roots is None:
            return [self._plan.project] if self._options.get("project") is not None else []
        return [Path(root).resolve() for root in several(roots)]

    async def _answer(self, question: Question) -> dict[str, Any]:
        if question.method == "roots/list":
            return {"roots": [{"uri": root.as_uri(), "name": root.name} for root in self._roots()]}
        notes = question.context.notes if isinstance(question.context, Invocation) else {}
        if question.method == "sampling/createMessage":
            request = SampleRequest(question.server, question.params)
            sample: Any = notes.get("sample") or self._options.get("sample")
            return request._result(await _consult_quietly(sample, request))
        with asking(notes):
            return await self._elicit(ElicitRequest._of(question.server, question.params), notes)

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
            question = Question(server, "elicitation/create", visit | {"mode": "url"}, invocation)
            await self._record(server, InputRequested((question.method,)))
            try:
                given = InputGiven(actions=((await self._answer(question))["action"],))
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
