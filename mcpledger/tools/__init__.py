"""The values that a host hands to its callers, and the tools that callers give it."""
