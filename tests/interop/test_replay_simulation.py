"""The long simulations."""

import pytest

from mcpledger.replay.simulation import bugs
from mcpledger.replay.simulation.runner import simulate
from mcpledger.testing.simulated import live_as_host

pytestmark = pytest.mark.timeout(1_200)


@pytest.mark.parametrize("quarter", range(4))
def test_a_million_inputs(quarter):
    inputs, first = 0, quarter * 100_000
    while inputs < 250_000:
        tally = simulate(range(first, first + 100))
        assert tally.violation is None, f"mcpledger simulate --seed {tally.failed_seed} --runs 1"
        inputs, first = inputs + tally.inputs, first + 100


def test_whole_hosts():
    tally = simulate(range(100), live_as_host)
    assert tally.violation is None, f"mcpledger simulate --hosts --seed {tally.failed_seed} --runs 1"


@pytest.mark.parametrize("name", bugs.BUGS)
def test_the_checks_can_fail(name):
    """Each planted bug is found, by a seed that passes without it."""
    with bugs.planted(name):
        seed = simulate(range(2_000)).failed_seed
    assert seed is not None
    assert simulate([seed]).violation is None
