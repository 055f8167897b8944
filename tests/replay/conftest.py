from mcpledger.testing.fixtures import bundle  # noqa: F401
