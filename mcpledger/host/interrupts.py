"""Keeps Ctrl-C out of a host's own tasks, so that it lands in the embedder's code and the host can close."""

import trio


class _InheritProtection(trio.abc.Instrument):
    """Extends a system task's protection from Ctrl-C to its descendants, including those of libraries.

    Trio's public decorator protects a function everywhere, not one task, so this sets a private attribute.
    tests/faults/test_embedding.py fails if Trio stops honouring it.
    """

    def task_spawned(self, task: trio.lowlevel.Task) -> None:
        parent = task.parent_nursery and task.parent_nursery.parent_task
        # Trio's own first task is protected too, and is the parent of the main task.
        if parent and parent.parent_nursery is not None and parent._ki_protected:  # noqa: SLF001
            task._ki_protected = True  # noqa: SLF001


_INSTRUMENT = _InheritProtection()


def protect_descendants() -> None:
    trio.lowlevel.add_instrument(_INSTRUMENT)
