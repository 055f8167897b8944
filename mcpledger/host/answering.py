"""Answers to what servers ask of the host."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict, cast

from mcpledger.actors.facts import object_at, text_at
from mcpledger.actors.services import Question
from mcpledger.config.options import StrPath, several
from mcpledger.host.callbacks import consult
from mcpledger.host.gating import Gating


@dataclass(frozen=True)
class ElicitRequest:
    server: str
    message: str
    mode: str
    schema: dict[str, Any]
    url: str


class AnsweringOptions(TypedDict, total=False):
    roots: Sequence[StrPath] | None  # By default the project's folder, if `project` is given.
    elicit: Callable[[ElicitRequest], Awaitable[dict[str, Any] | None] | dict[str, Any] | None] | None


class Answering(Gating):
    def _offers(self) -> tuple[str, ...]:
        options = cast(AnsweringOptions, self._options)
        return tuple(
            name for name, has in (("roots", self._roots()), ("elicitation", options.get("elicit"))) if has
        )

    def _roots(self) -> list[Path]:
        roots = cast(AnsweringOptions, self._options).get("roots")
        if roots is None:
            return [self._plan.project] if self._options.get("project") is not None else []
        return [Path(root).resolve() for root in several(roots)]

    async def _answer(self, question: Question) -> dict[str, Any]:
        if question.method == "roots/list":
            return {"roots": [{"uri": root.as_uri(), "name": root.name} for root in self._roots()]}
        elicit, params = cast(AnsweringOptions, self._options).get("elicit"), question.params
        assert elicit is not None
        schema, mode = object_at(params, "requestedSchema"), text_at(params, "mode") or "form"
        content = await consult(
            elicit,
            ElicitRequest(question.server, text_at(params, "message"), mode, schema, text_at(params, "url")),
        )
        return {"action": "decline"} if content is None else {"action": "accept", "content": content}
