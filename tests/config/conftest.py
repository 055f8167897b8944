from tests.config.machine import command, machine  # noqa: F401
