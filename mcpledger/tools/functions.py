"""The embedder's Python functions as tools: a schema from the annotations, and a result from the value."""

import inspect
import re
import typing
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Annotated, Any

import trio

from mcpledger.actors.codec.encoder import encode_received, quoted, unquoted
from mcpledger.actors.embedder import callers_loop
from mcpledger.actors.transports.channel import name_failure
from mcpledger.events.errors import ConfigError
from mcpledger.events.text import map_scalars
from mcpledger.tools.builtins import BUILT_INS
from mcpledger.tools.values import ToolResult, text_block, text_result

Functions = Iterable[Callable[..., Any]] | Mapping[str, Callable[..., Any]]


async def call_function(work: partial[Any], threads: trio.CapacityLimiter) -> Any:
    """Run async code on the embedder's loop, and other code in a thread because it may block."""
    target = work.func
    if inspect.iscoroutinefunction(target) or inspect.iscoroutinefunction(type(target).__call__):
        return await callers_loop().run(work)
    # In a list, or Trio would refuse the coroutine that a lambda around an async function returns.
    (result,) = await trio.to_thread.run_sync(lambda: [work()], abandon_on_cancel=True, limiter=threads)
    return await callers_loop().consult(lambda: result) if inspect.isawaitable(result) else result


class Function:
    """A Python function with its tool definition and the model that checks its arguments."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        import pydantic

        if inspect.isasyncgenfunction(function) or inspect.isgeneratorfunction(function):
            raise TypeError("it must return its result, not yield it")
        self._function = function
        self._positional: list[str] = []
        fields: dict[str, Any] = {}
        # Fields go by number, since an argument may be called `json`, `copy` or `_private`.
        for index, (parameter, annotation) in enumerate(_parameters(function)):
            default = ... if parameter.default is parameter.empty else parameter.default
            descriptions = [item for item in getattr(annotation, "__metadata__", ()) if isinstance(item, str)]
            options: dict[str, Any] = {"description": descriptions[0]} if descriptions else {}
            fields[f"f{index}"] = (
                Annotated[annotation, pydantic.Field(alias=parameter.name, **options)],
                default,
            )
            if parameter.kind is parameter.POSITIONAL_ONLY:
                self._positional.append(parameter.name)
        self._model = pydantic.create_model(name, __config__=pydantic.ConfigDict(extra="forbid"), **fields)
        schema = self._model.model_json_schema()
        for item in (schema, *schema["properties"].values()):
            item.pop("title", None)
        description = inspect.getdoc(function.func if isinstance(function, partial) else function) or ""
        self.definition = {"name": name, "description": description, "inputSchema": schema}

    def converted(self, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the arguments as the function would get them, in JSON's types."""
        import pydantic

        try:
            checked = self._model.model_validate(dict(arguments))
            # Not mode="json", which masks a `SecretStr`: a hook may hand these arguments back.
            values = checked.model_dump(by_alias=True, exclude_unset=True, warnings=False)
            as_json: Mapping[str, Any] = pydantic.TypeAdapter(Any).dump_python(
                map_scalars(values, _unmasked), mode="json", fallback=str
            )
        except Exception:
            return arguments  # `run` says what is wrong with them.
        return as_json

    async def run(self, arguments: dict[str, Any], threads: trio.CapacityLimiter) -> ToolResult:
        import pydantic

        try:
            checked = self._model.model_validate(arguments)
        except pydantic.ValidationError as error:
            problems = (f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors())
            return text_result(f"Invalid arguments. {'; '.join(problems)}", is_error=True)
        named = {str(field.alias): getattr(checked, key) for key, field in self._model.model_fields.items()}
        positional = [named.pop(name) for name in self._positional]
        return _as_result(await call_function(partial(self._function, *positional, **named), threads))


def read_functions(supplied: Functions) -> dict[str, Function]:
    if callable(supplied):
        supplied = [supplied]
    named = (
        supplied.items()
        if isinstance(supplied, Mapping)
        else [(getattr(f, "__name__", ""), f) for f in supplied]
    )
    functions: dict[str, Function] = {}
    for name, function in named:
        if not re.fullmatch(r"(?!mcp__)[A-Za-z0-9_-]{1,64}", name):
            advice = "use up to 64 letters, digits, _ and -, not beginning with mcp__"
            raise ConfigError(f"{name!r} cannot name a tool: {advice}, as in functions={{name: function}}")
        if name in functions or name in BUILT_INS:
            raise ConfigError(f"there is already a tool named {name}")
        try:
            functions[name] = Function(name, function)
        except Exception as error:
            cause = name_failure(error).partition("\n")[0]
            raise ConfigError(f"the function {name} cannot be a tool: {cause}") from None
    return functions


def _parameters(function: Callable[..., Any]) -> list[tuple[inspect.Parameter, Any]]:
    """Return the parameters and their types, without those that a `partial` has bound."""
    bound = function.keywords if isinstance(function, partial) else {}
    return [
        (parameter, typing.Any if parameter.annotation is parameter.empty else parameter.annotation)
        for parameter in inspect.signature(function, eval_str=True).parameters.values()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        and parameter.name not in bound
    ]


def _unmasked(value: Any) -> Any:
    return value.get_secret_value() if hasattr(value, "get_secret_value") else value


def _as_result(value: Any) -> ToolResult:
    import pydantic

    if isinstance(value, ToolResult):
        return value
    if value is None or isinstance(value, str):
        return ToolResult({"content": [] if value is None else [text_block(value)]})
    keep_nan = pydantic.ConfigDict(ser_json_inf_nan="constants")  # The default turns NaN into null.
    adapter = pydantic.TypeAdapter[Any](Any, config=keep_nan)
    as_json = unquoted(adapter.dump_python(quoted(value), mode="json", fallback=str))
    result = {"content": [text_block(encode_received(as_json).decode())]}
    return ToolResult(result | {"structuredContent": as_json} if isinstance(as_json, dict) else result)
