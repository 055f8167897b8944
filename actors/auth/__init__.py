"""Credentials at the edge. Only `client`, `grants` and `steps` import the SDK, and they load when needed."""
