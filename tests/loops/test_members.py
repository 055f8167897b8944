"""The asyncio and blocking wrappers have the whole API."""

import inspect
import typing

import pytest

from mcpledger import aio, sync
from mcpledger.host.host import Host
from mcpledger.host.options import HostOptions
from mcpledger.toolbox.toolbox import Toolbox
from tests.loops.test_callbacks import CALLBACK_OPTIONS


def public(cls):
    return {name: member for name, member in inspect.getmembers(cls) if not name.startswith("_")}


def kind(member):
    if isinstance(member, property):
        return "property"
    if inspect.isasyncgenfunction(member):
        return "async iterator"
    if inspect.isgeneratorfunction(member):
        return "iterator"
    return "async" if inspect.iscoroutinefunction(member) else "plain"


@pytest.mark.parametrize("original", [Host, Toolbox])
@pytest.mark.parametrize("wrapper", [aio, sync])
def test_no_member_is_missing(wrapper, original):
    """Each public member is in each wrapper, of the right kind, and wraps the method of the same name."""
    wanted, found = public(original), public(getattr(wrapper, original.__name__))
    assert found.keys() == wanted.keys()
    changes = {"async": "plain", "async iterator": "iterator"} if wrapper is sync else {}
    for name, member in wanted.items():
        assert kind(found[name]) == changes.get(kind(member), kind(member)), name
        assert kind(member) == "property" or found[name].__wrapped__ is member, name


def test_no_callback_goes_untested():
    """A new option or argument that takes a callback needs a test that it runs on the caller's side."""
    hints = typing.get_type_hints(HostOptions)
    for name, method in (*public(Host).items(), *public(Toolbox).items()):
        if callable(method):
            hints |= {
                f"{name}({key}=)" if key != "progress" else key: hint
                for key, hint in typing.get_type_hints(method).items()
            }
    takes_callback = {name for name, hint in hints.items() if "Callable" in str(hint) or "Hook" in str(hint)}
    assert takes_callback == CALLBACK_OPTIONS


@pytest.mark.parametrize("wrapper", [aio, sync])
def test_a_misspelled_option_is_named(wrapper):
    """As on Trio, before anything starts."""
    with pytest.raises(TypeError, match="did you mean allow"):
        wrapper.open_host(alow=[])
