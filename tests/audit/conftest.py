from tests.store.logs import path  # noqa: F401
