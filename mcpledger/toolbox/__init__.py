"""What a model sees: tool definitions in its API's format, search, and results that fit its context."""
