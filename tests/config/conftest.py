from tests.config.machine import machine  # noqa: F401
