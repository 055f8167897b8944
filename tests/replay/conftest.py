import sys
from types import SimpleNamespace

import pytest

from mcpledger.cli.app import main
from mcpledger.testing.fixtures import bundle

__all__ = ["bundle"]


@pytest.fixture
def command(capsys, monkeypatch):
    """As `cli`, but in this process, which is much quicker."""

    def run(*args, status=0):
        monkeypatch.setattr(sys, "argv", ["mcpledger", *map(str, args)])
        with pytest.raises(SystemExit) as ended:
            main()
        stdout, stderr = capsys.readouterr()
        assert (ended.value.code or 0) == status, stdout + stderr
        return SimpleNamespace(stdout=stdout, stderr=stderr)

    return run
