"""Every protocol decision, as a function of the state and one input.

`step` returns events, which are facts to record, and effects, which are work for the actor. The machine has
no clock, randomness or I/O: time comes with each input, and jitter from a recorded seed. So the same inputs
always give the same decisions, and that is all that replay needs.
"""

from mcpledger.actors.machine.dispatch import step
from mcpledger.actors.machine.links import opening
from mcpledger.actors.machine.state import KNOWN_RULES, RULES, Machine, checkpoint, restore

__all__ = ["KNOWN_RULES", "RULES", "Machine", "checkpoint", "opening", "restore", "step"]
