"""200 rounds of `kill -9`, each of three hosts on one log."""

import pytest

from tests.store.kill_rounds import run_rounds


@pytest.mark.unreplayable  # Each round has already replayed its log.
@pytest.mark.parametrize("seed", range(1, 11))
def test_killed_hosts_lose_nothing(scratch, seed):
    outcomes = run_rounds(scratch.project, rounds=20, seed=seed)
    assert outcomes.keys() == {"answered", "unknown"}
