"""Shipping, as far as it can be tested without a database. The rest is in tests/interop."""

import socket

import pytest

import mcpledger
from tests.store.logs import Scribe
from tests.support import events, hosting, until


@pytest.fixture
def port():
    """It accepts connections, and says nothing."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


async def test_a_database_that_hangs_delays_no_call_and_not_the_close(port, monkeypatch):
    monkeypatch.setattr("mcpledger.host.maintenance._LAST_SHIPMENT_S", 0.01)
    async with hosting(host={"ship": f"postgresql://127.0.0.1:{port}/x?connect_timeout=600"}) as (host, _):
        assert (await host.call("mcp__s__count")).text == "1"
    assert events(host)[-1].type == "run-ended"


@pytest.mark.parametrize("password", ["hunter2", "p@hunter2", "p/hunter2", "%zzhunter2"])
def test_no_message_holds_the_password(path, command, password):
    Scribe(path, "a").close()
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"postgresql://ada:{password}@127.0.0.1:{unheard.getsockname()[1]}/fleet"
        for args in (
            ["ship", url, "--log", path],
            ["prune", "--log", url],
            ["ship", f"x{url}", "--log", path],
        ):
            assert "hunter2" not in command(*args, status=2).err


def test_a_host_refuses_what_is_no_url():
    with pytest.raises(mcpledger.ConfigError, match="starts with postgresql://"):
        mcpledger.open_host(servers={}, ship="fleet.db")


async def test_any_failure_to_ship_is_logged_and_the_host_still_closes(monkeypatch):
    def fail(_shipper):
        raise KeyError(b"run")

    monkeypatch.setattr("mcpledger.store.shipper.Shipper.ship", fail)
    async with hosting(host={"ship": "postgresql://127.0.0.1/never-reached"}) as (host, _):
        [failure] = await until(lambda: events(host, "upkeep-failed"))
    assert (failure.task, "KeyError" in failure.reason) == ("shipping", True)
