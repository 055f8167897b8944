"""Keeps Ctrl-C out of a host's own tasks, so that it lands in the embedder's code and the host can close."""

import trio


class _InheritProtection(trio.abc.Instrument):
    """Trio protects a system task but not its children, some of which no decorator of ours can reach."""

    def task_spawned(self, task: trio.lowlevel.Task) -> None:
        parent = task.parent_nursery and task.parent_nursery.parent_task
        # Trio's own first task is protected too, and is the parent of the main task.
        if parent and parent.parent_nursery is not None and getattr(parent, "_ki_protected", False):
            task._ki_protected = True


_INSTRUMENT = _InheritProtection()


def protect_descendants() -> None:
    trio.lowlevel.add_instrument(_INSTRUMENT)
