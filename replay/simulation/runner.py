"""Runs one simulation for each seed, and shrinks the first failure."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mcpledger.actors import machine
from mcpledger.replay.memory import MemoryLog
from mcpledger.replay.script.moves import Script, moves_of, rows_of
from mcpledger.replay.shrinker import SIMULATED, minimize, same_violation, shrink
from mcpledger.replay.simulation.invariants import Violation
from mcpledger.replay.simulation.world import SERVER, TURNS, World
from mcpledger.store.base import Log


class Outcome(NamedTuple):
    """The result of one simulation."""

    violation: Violation | None
    inputs: int
    evidence: Callable[[], Log]


Simulator = Callable[[int, Iterable[int]], Outcome]  # From a seed, and the turns to keep.


@dataclass
class Tally:
    """The totals of many simulations, and the first failure."""

    runs: int = 0
    inputs: int = 0
    failed_seed: int | None = None
    violation: Violation | None = None


def simulate_machine(seed: int, turns: Iterable[int]) -> Outcome:
    world, violation = World(seed), None
    try:
        world.run(turns)
    except Violation as found:
        violation = found

    def evidence() -> Log:
        """Return the run as a log, shrunk if the check can be made without the model server."""
        limits, pages, run = world.limits, world.server.page, f"{SIMULATED}{seed}"
        moves = list(moves_of(world.history, machine.Machine(limits=limits, pages=pages)))
        small = violation and shrink(Script(SERVER, limits, pages, moves), same_violation(violation.check))
        return MemoryLog(small.rows(run) if small else rows_of(world.history, run, SERVER, limits), pages)

    return Outcome(violation, len(world.history), evidence)


def simulate(seeds: Iterable[int], simulate_one: Simulator = simulate_machine) -> Tally:
    """Run the seeds up to the first that breaks an invariant."""
    tally = Tally()
    for seed in seeds:
        outcome = simulate_one(seed, range(TURNS))
        tally.runs, tally.inputs = tally.runs + 1, tally.inputs + outcome.inputs
        if outcome.violation is not None:
            tally.failed_seed, tally.violation = seed, outcome.violation
            break
    return tally


def shrunk_failure(seed: int, check: str, simulate_one: Simulator = simulate_machine) -> Log:
    def attempt(turns: Sequence[int]) -> Sequence[int] | None:
        violation = simulate_one(seed, turns).violation
        return turns if violation is not None and violation.check == check else None

    return simulate_one(seed, minimize(range(TURNS), attempt, windows=False)).evidence()
