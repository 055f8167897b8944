"""An embedder's callback may be a plain function or an async one. Either runs on the embedder's own loop."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from mcpledger.actors.embedder import callers_loop

Request = TypeVar("Request")
Result = TypeVar("Result")


async def consult(callback: Callable[[Request], Awaitable[Result] | Result], request: Request) -> Result:
    return await callers_loop().consult(callback, request)
