"""Stand-ins: servers that are played from a recording or a model, over any transport."""
