from tests.store.logs import command, path

__all__ = ["command", "path"]
