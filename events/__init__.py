"""The vocabulary: specs, inputs, events, effects, records and their codec. Nothing here does I/O."""
