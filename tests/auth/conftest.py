import pytest

from tests.auth.authority import Authority


@pytest.fixture
def authority():
    with Authority() as server:
        yield server
