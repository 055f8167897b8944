"""What the product has today, a line each: names, parameters, commands, flags and stored fields."""

import inspect

import msgspec
import typer

import mcpledger
from mcpledger import aio, sync, testing
from mcpledger.cli.app import build
from mcpledger.events import records
from mcpledger.events.limits import Limits
from mcpledger.host.options import HostOptions
from mcpledger.store.views import STATES

MADE_BY_USERS = ("Bridge", "Hook", "Locations", "ToolResult", "Fault", "FaultyServer", "Recording")


def python_names():
    for module in (mcpledger, testing):
        for name in module.__all__:
            yield from _describe(f"{module.__name__}.{name}", getattr(module, name))
    # Their members are those of the Trio classes, as tests/loops/test_members.py checks.
    yield from (f"{module.__name__}.{name}" for module in (aio, sync) for name in module.__all__)
    yield from (f"option {name}" for name in HostOptions.__optional_keys__)
    yield from (f"limit {name}" for name in Limits.__struct_fields__)
    yield from (f"state {name}" for name in STATES)


def commands(command=None, path="mcpledger"):
    command = command or typer.main.get_command(build())
    yield f"command {path}"
    arguments = [item for item in command.params if item.param_type_name == "argument"]
    yield from (f"command {path} argument {index}" for index in range(len(arguments)))
    yield from (
        f"command {path} {flag}" for item in command.params if item not in arguments for flag in item.opts
    )
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{path} {name}")


def stored_fields():
    """With their defaults, which are left out of records and so can never change."""
    seen = set()

    def walk(label, kind):
        yield label
        for field in kind.fields:
            default = (
                ""
                if field.default is msgspec.NODEFAULT
                else f" = {msgspec.json.encode(field.default).decode()}"
            )
            yield f"{label}.{field.encode_name}{default}"
            for inner in _structs_in(field.type):
                if inner.cls not in seen and inner.tag is None and inner.cls is not Limits:
                    seen.add(inner.cls)
                    yield from walk(f"stored {inner.cls.__name__}", inner)

    for family, kinds in (("event", records.EVENT_TYPES.values()), ("input", records.INPUT_TYPES.values())):
        for kind in map(msgspec.inspect.type_info, kinds):
            yield from walk(f"{family} {kind.tag}", kind)


def members(kind):
    """The public ones, without those of an exported or built-in base."""
    names = {*dir(kind), *getattr(kind, "__dataclass_fields__", ())}
    if issubclass(kind, Exception):
        return set(vars(kind("cause"))).difference(*(vars(base("cause")) for base in kind.__bases__))
    inherited = [dir(base) for base in _exported_bases(kind)]
    return {name for name in names.difference(*inherited) if not name.startswith("_")}


def _exported_bases(kind):
    return [base for base in kind.__mro__[1:] if base.__name__ in mcpledger.__all__]


def _describe(label, thing):
    yield label
    if inspect.isclass(thing):
        yield from (f"{label} is {base.__name__}" for base in _exported_bases(thing))
        if thing.__name__ in MADE_BY_USERS:
            yield from _parameters(label, thing)
        for name in members(thing):
            yield from _describe(f"{label}.{name}", getattr(thing, name, None))
    elif inspect.isroutine(thing) and callable(thing):
        if inspect.iscoroutinefunction(thing):
            yield f"{label} is async"
        yield from _parameters(label, thing)


def _parameters(label, function):
    parameters = [item for item in inspect.signature(function).parameters.values() if item.name != "self"]
    for index, item in enumerate(parameters):
        place = "keyword" if item.kind in (item.KEYWORD_ONLY, item.VAR_KEYWORD) else index
        yield f"{label}({place}: {item.name}{'' if item.default is item.empty else '='})"


def _structs_in(kind):
    if isinstance(kind, msgspec.inspect.StructType):
        yield kind
    inner = [getattr(kind, name, None) for name in ("item_type", "value_type")]
    for part in filter(None, [*inner, *getattr(kind, "types", ()), *getattr(kind, "item_types", ())]):
        yield from _structs_in(part)
