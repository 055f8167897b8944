"""For pytest: put `pytest_plugins = ["mcpledger.testing.fixtures"]` in the top `conftest.py`."""

from collections.abc import Callable

import pytest

from mcpledger.config.options import StrPath
from mcpledger.testing.recording import Recording


@pytest.fixture
def bundle(request: pytest.FixtureRequest) -> Callable[[StrPath], Recording]:
    """Opens a bundle by its path from the test's own folder."""
    return lambda path: Recording(request.path.parent / path)
