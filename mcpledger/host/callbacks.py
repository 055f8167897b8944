"""An embedder's callback may be a plain function or an async one."""

import inspect
from collections.abc import Awaitable, Callable
from typing import TypeVar

Request = TypeVar("Request")
Result = TypeVar("Result")


async def consult(callback: Callable[[Request], Awaitable[Result] | Result], request: Request) -> Result:
    result = callback(request)
    return await result if inspect.isawaitable(result) else result
