"""For an embedder's tests: recordings to step through, shrink and run a host on, and a faulty server."""

from mcpledger.replay.faulty import Fault, FaultyServer
from mcpledger.replay.steps import Step
from mcpledger.testing.recording import Recording

__all__ = ["Fault", "FaultyServer", "Recording", "Step"]
